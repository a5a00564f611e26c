"""The stages of a split folder, as one model."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from rowcall import host
from rowcall.backends.pipeline import plan as plans
from rowcall.backends.pipeline.stages import LoadedStage, devices_of, open_stage
from rowcall.backends.row_by_row import run_each, run_none
from rowcall.errors import UnsuitedOption
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, fingerprint_of, set_verdict
from rowcall.models.names import PLAN
from rowcall.models.traits import Traits
from rowcall.models.verdict import Verdict, declared
from rowcall.tensors import Signature, Tensors, TensorSpec, listed, row_count
from rowcall.tensors.column import Column


class PipelineModel(Model):
    """A call takes its batch through every stage. The stages overlap because several calls are in flight.

    Memory is bounded by their number, and a call drops each tensor after the last stage that reads it.
    """

    thread_safe = True

    def __init__(self, folder: Path, options: ModelConfig) -> None:
        plan = plans.read(folder)
        whole = plan.model.signature()
        devices = devices_of(plan, options)
        self._folder, self._workers = folder, options.workers
        self._names = options.outputs or [spec.name for spec in whole.outputs]
        self._row_by_row = plan.model.row_by_row
        self.stages: list[LoadedStage] = []
        with ExitStack() as undo:
            undo.callback(self.close)
            for stage in _needed(plan, self._names):
                self.stages.append(open_stage(folder, stage, devices[stage.name], options))
            specs = {spec.name: spec for stage in self.stages for spec in stage.model.signature.outputs}
            specs |= {spec.name: spec for spec in whole.outputs}
            self.signature = Signature(
                map(self._with_column, whole.inputs), [specs[name] for name in self._names]
            )
            set_verdict(self, verdict := self._verdict(plan, options.independence))
            undo.pop_all()
        self._rows_known = verdict.row_for_row and verdict.word != "auto" and not verdict.declared
        self.classes = None if plan.model.classes is None else tuple(plan.model.classes)
        self.fingerprint = fingerprint_of(
            b"", "pipeline", [s.fingerprint for s in self.stages], options.outputs
        )
        parts = [stage.model.traits for stage in self.stages]
        warnings = (
            getattr(stage.model, "batch_axis_warnings", {}).get(spec.name)
            for stage in self.stages
            for spec in whole.inputs
        )
        self.traits = Traits(
            trusted_io=True,
            batch_axis_warning=next(filter(None, warnings), None),
            platform="pipeline",
            size_bytes=sum(part.size_bytes or 0 for part in parts) or None,
            files=((folder / PLAN).absolute(), *(path for part in parts for path in part.files)),
        )
        self._prepare()

    def run(self, inputs: Tensors) -> Tensors:
        if self._row_by_row and (rows := row_count(inputs)) > 1:
            return run_each(self.run, inputs, rows)
        if self._rows_known and not any(map(len, inputs.values())):
            return run_none(self.run, inputs)
        tensors = dict(self.signature.check(inputs))
        for stage, kept in zip(self.stages, self._kept, strict=True):
            with self._turns[stage.device]:
                tensors |= stage.run(tensors)
            tensors = {name: array for name, array in tensors.items() if name in kept}
        return {name: tensors[name] for name in self._names}

    def close(self) -> None:
        for stage in self.stages:
            stage.model.close()

    def __getstate__(self) -> dict[str, Any]:
        """A local stage carries its files' bytes, and a remote one its address."""
        return {name: value for name, value in vars(self).items() if name != "_turns"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def __repr__(self) -> str:
        return f"<split model {self._folder}>"

    def _with_column(self, spec: TensorSpec) -> TensorSpec:
        """An input takes missing values if every stage that reads it does."""
        read = [s for stage in self.stages for s in stage.model.signature.inputs if s.name == spec.name]
        return spec.with_column(Column(takes_missing=all(s.column.takes_missing for s in read or [spec])))

    def _make_turns(self) -> None:
        # There are callers enough for all the devices, who would only slow each other on one of this host's.
        self._turns = {
            s.device: nullcontext() if s.device.host else threading.Semaphore(self._workers or s.calls)
            for s in self.stages
        }

    def _prepare(self) -> None:
        calls = {stage.device: stage.calls for stage in self.stages}
        self.concurrency = max(sum(calls.values()), len(self.stages))
        self._make_turns()
        host.call_after_fork(self._make_turns)
        self._kept = [
            {*self._names, *(name for later in self.stages[index + 1 :] for name in later.plan.inputs)}
            for index in range(len(self.stages))
        ]
        for stage in self.stages:  # each ran when it was cut, so rows that fail in it are at fault
            stage.model.traits = replace(stage.model.traits, not_warmed=False)

    def _verdict(self, plan: plans.Plan, word: str) -> Verdict:
        found = plan.model.verdict()
        if word != "auto":
            return declared(word, self.signature, random=found.random)
        if {tensor.name for tensor in plan.model.outputs}.issuperset(self._names):
            return found
        # What was found for the outputs does not hold for a tensor between two stages.
        if found.coupled:
            return Verdict(found.word, found.reason, found.random)
        return declared("auto", self.signature)


def _needed(plan: plans.Plan, outputs: Sequence[str]) -> list[plans.Stage]:
    """The stages that these outputs depend on."""
    known = dict.fromkeys(name for stage in reversed(plan.stages) for name in stage.outputs)
    if unknown := [name for name in outputs if name not in known]:
        raise UnsuitedOption(
            f"unknown output {unknown[0]!r}: the stages give {listed(known)}", option="outputs"
        )
    wanted, stages = set(outputs), []
    for stage in reversed(plan.stages):
        if wanted.intersection(stage.outputs):
            wanted.update(stage.inputs)
            stages.append(stage)
    return stages[::-1]
