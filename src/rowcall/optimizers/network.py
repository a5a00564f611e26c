"""The network inside a model, and a faster one in its place."""

import logging
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from rowcall.errors import ModelError
from rowcall.models.model import Model, call, fingerprint_of, verdict_state
from rowcall.models.model_files import ModelFiles
from rowcall.models.optimization_record import Record
from rowcall.models.wrapper import Composite, Wrapper
from rowcall.optimizers.candidates.candidate import Candidate
from rowcall.tensors import Tensors, join_rows, row_count, take_rows

log = logging.getLogger("rowcall")


def network_of(model: Model) -> Model:
    """What lies under a model's options, devices, tokenizer and head."""
    return network_of(model.parts[0]) if isinstance(model, Composite) else model


def with_network(model: Model, make: Callable[[Model], Model]) -> Model:
    """The same model around `make(network)`."""
    if not isinstance(model, Composite):
        return make(model)
    made = model.with_parts([with_network(part, make) for part in model.parts])
    made.traits = replace(made.traits, example=model.traits.example, not_warmed=model.traits.not_warmed)
    return made


class FasterNetwork(Wrapper):
    """A candidate in the place of a network.

    The original stays loaded. It answers, or refuses, each row that the candidate was not built for or fails
    on, so errors are the original's.
    """

    def __init__(
        self,
        original: Model,
        candidate: Candidate,
        files: ModelFiles,
        record: Record | None = None,
        workers: int | None = sys.maxsize,
    ) -> None:
        if reason := candidate.unavailable(original):
            raise ModelError(f"{candidate.name} cannot run on {socket.gethostname()}, since {reason}")
        super().__init__(original, candidate, files, record)
        self._name = candidate.name
        self._runner = candidate.open(original, files, workers)
        self.concurrency, self.thread_safe = self._runner.concurrency, self._runner.thread_safe
        self._in_original = nullcontext() if original.thread_safe else threading.Lock()
        self.traits = replace(original.traits, optimization=record)
        if candidate.level == "fast":
            self.traits = replace(
                self.traits, low_precision=candidate.name, draft_images=candidate.draft_images
            )
            if original.fingerprint:
                facts = original.fingerprint, candidate.name, candidate.runtime_version()
                self.fingerprint = fingerprint_of(b"", "fast", *facts)
        #: How many rows the original has answered.
        self.passed_on = 0

    def run(self, inputs: Tensors) -> Tensors:  # type: ignore[override]
        if (outputs := self._try(inputs)) is not None:
            return outputs
        # The other rows stay with the candidate, so that no row's answer depends on its neighbours.
        rows = row_count(inputs)
        if rows > 1 and self._runner.takes_shapes(take_rows(inputs, slice(1))):
            halves = slice(rows // 2), slice(rows // 2, None)
            return join_rows([self.run(take_rows(inputs, half)) for half in halves])
        with self._in_original:
            outputs = call(self.wrapped, inputs)
        if rows and not self.passed_on:
            log.warning(
                "%r: the original answers some rows, such as those with NaN or of an unusual shape", self
            )
        self.passed_on += rows
        return outputs

    def _try(self, inputs: Tensors) -> Tensors | None:
        # Runtimes disagree on what an operator makes of NaN, and narrow floats overflow.
        with suppress(Exception):
            if self._runner.takes_shapes(inputs) and _is_finite(inputs):
                outputs = self._runner.run(inputs)
                if outputs is not None and _is_finite(outputs):
                    return outputs
        return None

    def replicate(self) -> Model:
        return self  # a copy of the original would not make the candidate any faster

    def close(self) -> None:
        self._runner.close()
        super().close()

    def __reduce__(self) -> tuple[object, ...]:
        """Another process runs the same candidate, or fails to load."""
        return FasterNetwork, (self.wrapped, *self._recipe), verdict_state(self)

    def __repr__(self) -> str:
        return f"{repr(self.wrapped)[:-1]}, as {self._name}>"


def _is_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(array).all() for array in tensors.values() if array.dtype.kind == "f")
