"""An ONNX file, run by ONNX Runtime."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from rowcall import host
from rowcall.backends.kinds import OnnxNetwork
from rowcall.backends.onnx import edits as onnx_edits
from rowcall.backends.onnx import file as onnx_file
from rowcall.backends.onnx import graph as onnx_graph
from rowcall.backends.onnx.inputs import batch_axis_warnings, inputs_that_take_nan
from rowcall.backends.onnx.output_shapes import true_outputs, unsqueezed_fingerprint
from rowcall.backends.onnx.session import open_session, plain
from rowcall.backends.row_by_row import run_each, run_none
from rowcall.backends.unseen import ANY_SPELLING, UnseenCategories
from rowcall.checks.made_up_rows import made_up_rows
from rowcall.checks.probe import probe
from rowcall.errors import InvalidInput, ModelError, Option, OutOfMemory, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import GPU_CALLS, Model, call, fingerprint_of, set_verdict, verdict_state
from rowcall.models.model_files import ModelFiles
from rowcall.models.multi_device import on_each_device
from rowcall.models.traits import Traits
from rowcall.models.verdict import UNDECIDED, Verdict, declared, from_inputs, without_rows
from rowcall.tensors import Signature, Tensors, TensorSpec, row_count, shape_text
from rowcall.tensors.column import Column

_MOST_WORKERS = 8  # each needs the GIL between runs
_DTYPES: dict[str, Any] = {
    **{f"tensor({t})": t for bits in (8, 16, 32, 64) for t in (f"int{bits}", f"uint{bits}")},
    "tensor(float16)": "float16",
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(bool)": bool,
    "tensor(string)": str,
}


def load(path: Path, config: ModelConfig) -> Model:
    return on_each_device(lambda one: OnnxModel(ModelFiles(path), one), config)


def cpu_budget(workers: int | None) -> tuple[int, int]:
    """The runs to have in flight, and the size of the runtime's pool, which counts the calling thread.

    A worker a CPU gave 15% more than sharing each run among threads. The pool gets the CPUs that are left.
    """
    cpus = host.usable_cpus()
    concurrency = min(cpus, _MOST_WORKERS)
    return concurrency, max(1, cpus - (workers or concurrency) + 1)


class OnnxModel(OnnxNetwork):
    """One thread-safe session: every replica is this object, and there is one copy of the weights."""

    thread_safe = True
    _session: Any
    _count_unseen: Any

    def __init__(self, source: ModelFiles, options: ModelConfig) -> None:
        outputs, self._device = options.outputs, options.one_device
        on_cpu = self._device.kind == "cpu"
        file = onnx_file.read(source)
        graph = file.proto.graph
        self._path = source.path
        self.source, self.options = source, options.for_other_process()
        spelling = [ANY_SPELLING] * (not options.check_spelling)
        self.fingerprint = fingerprint_of(file.digest, "onnx", self._device.kind, outputs, *spelling)
        self.classes = onnx_graph.class_labels(graph)
        self.concurrency, self._threads = cpu_budget(options.workers) if on_cpu else (GPU_CALLS, 1)
        onnx_edits.adapt(file.proto, outputs)
        self.batch_axis_warnings = batch_axis_warnings(graph)
        self._takes_nan = inputs_that_take_nan(graph)
        self.traits = Traits(
            predictable_time=on_cpu and onnx_graph.has_predictable_time(file.proto),
            trusted_io=True,
            on_gpu=not on_cpu,
            batch_axis_warning=next(iter(self.batch_axis_warnings.values()), None),
            platform="onnxruntime_onnx",
            size_bytes=file.size,
            files=source.paths(),
        )
        self.categories = onnx_graph.categories(graph)
        self.row_by_row, self._count_unseen = False, None

        forced = onnx_graph.coupling(file.proto)
        if onnx_edits.has_batch_of_one(graph):
            found = self._open_for_any_batch(file, forced)
        else:
            self._open(file)
            found = self._examine(forced)
        if options.independence != "auto":
            found = declared(options.independence, self.signature, random=found.random)
        set_verdict(self, found)
        if self._squeezed and found.coupled:
            self.fingerprint = unsqueezed_fingerprint(self.fingerprint)
        if known := onnx_graph.known_strings(graph):  # only now that no rows are made up
            unseen = UnseenCategories(str(self._path), known, check_spelling=options.check_spelling)
            self._count_unseen = count = partial(_count_unseen, unseen)
            self.traits = replace(self.traits, counters=unseen.counters, check_hits=count)

    def run(self, inputs: Tensors) -> Tensors:
        if self.row_by_row and (rows := row_count(inputs)) > 1:
            return run_each(self.run, inputs, rows)
        # Given bytes, the runtime would compute on their repr. And it ignores an array's byte order.
        if self._takes_strings or _has_swapped_bytes(inputs):
            inputs = self.signature.check(inputs)
            if self._count_unseen:
                self._count_unseen(inputs)
        if self._rows_known and not any(map(len, inputs.values())):
            return run_none(self.run, inputs)
        try:
            # The session's Python wrapper would repeat the runtime's checks, at a quarter of a small run.
            outputs = dict(zip(self._names, self._session._sess.run(self._names, inputs, None), strict=True))
        except Exception as error:
            raise self._classify_error(error, inputs) from error
        for name in self._passed_on:  # older runtimes give a view of the input, and do not keep that alive
            outputs[name] = outputs[name].copy()
        if self._squeezed and len(inputs[self.signature.inputs[0].name]) == 1:
            outputs |= {name: outputs[name][None] for name in self._squeezed}
        return outputs

    def close(self) -> None:
        self._session, self.traits = None, replace(self.traits, not_warmed=True)

    def __reduce__(self) -> tuple[object, ...]:
        """It arrives with the same verdict, and one thread a run: the other process has its own budget."""
        return OnnxModel, (self.source, self.options), verdict_state(self)

    def __repr__(self) -> str:
        return f"<ONNX model {self._path}>"

    def _open(self, file: onnx_file.OnnxFile, proto: bytes | None = None) -> None:
        proto = proto or file.proto.SerializeToString()
        session = open_session(self._path, proto, file.weights, self._device, self._threads)
        graph = file.proto.graph
        # The runtime reports an unknown rank as the shape of a scalar.
        ranked = {v.name for v in (*graph.input, *graph.output) if v.type.tensor_type.HasField("shape")}
        inputs = [_spec(value, value.name in ranked, "input") for value in session.get_inputs()]
        outputs = [_spec(value, value.name in ranked, "output") for value in session.get_outputs()]
        inputs = [s.with_column(Column(takes_missing=s.name in self._takes_nan)) for s in inputs]
        self.signature = Signature(inputs, outputs)
        self._session = session
        self._names = [spec.name for spec in outputs]
        self._passed_on = [spec.name for spec in inputs if spec.name in self._names]
        self._takes_strings = any(spec.is_string for spec in inputs)
        self._squeezed: list[str] = []
        self._rows_known = False

    def _open_for_any_batch(self, file: onnx_file.OnnxFile, forced: Verdict | None) -> Verdict:
        """Run an export for one row in true batches if the probe agrees, and row by row otherwise."""
        original = file.proto.SerializeToString()
        if forced is None:
            onnx_edits.free_batch_axis(file.proto.graph)
            with suppress(ModelError):
                self._open(file)
                if (found := self._examine(None)).independent:
                    return found
        self._session = None
        self._open(file, original)
        self.signature = Signature(_with_rows(self.signature.inputs), _with_rows(self.signature.outputs))
        self.row_by_row = True
        found = self._examine(forced if forced and forced.random else None)
        if not found.coupled and self._rows_known:
            return Verdict("independent", "it was exported for one row, and runs row by row")
        return found

    def _examine(self, forced: Verdict | None) -> Verdict:
        """Decide on independence. Running made-up rows also warms the session."""
        self.traits = replace(self.traits, not_warmed=True)
        if rowless := from_inputs(self.signature):
            return forced or rowless
        run, found = partial(call, self), None
        if rows := made_up_rows(run, self.signature, self.categories):
            with suppress(RowcallError):
                outputs, self._squeezed = true_outputs(run, self.signature, rows[0])
                self.signature = Signature(self.signature.inputs, outputs)
            with suppress(RowcallError):
                found = probe(run, *rows, kind="made-up") or UNDECIDED
        if rows:
            example = {
                n: a[:1] if a.dtype.kind != "f" or n in self.categories else np.zeros_like(a[:1])
                for n, a in rows[0].items()
            }
            self.traits = replace(self.traits, example=example, not_warmed=False)
        if found is None:
            return forced or without_rows(self.signature.outputs, "output") or UNDECIDED
        if found.row_for_row:
            self._note_rows()
        return found if forced is None else replace(forced, row_for_row=found.row_for_row)

    def _note_rows(self) -> None:
        """The outputs follow the rows, though exporters often declare the example's batch size for them."""
        self.signature = Signature(self.signature.inputs, _with_rows(self.signature.outputs))
        self._rows_known = True

    def _classify_error(self, error: Exception, inputs: Tensors) -> RowcallError:
        if self._session is None:
            return ModelError(f"{self._path} has been closed")
        lengths: dict[str, tuple[str, int]] = {}
        for value in self._session.get_inputs():
            for axis, length in zip(value.shape, np.shape(inputs.get(value.name, 0)), strict=False):
                other, expected = lengths.setdefault(axis, (value.name, length))
                if isinstance(axis, str) and length != expected and other != value.name:
                    return InvalidInput(
                        f"input {value.name!r}: expected {axis} {expected}, as in {other!r}, got {length}"
                    )
        shapes = ", ".join(f"{name!r} of shape {shape_text(np.shape(a))}" for name, a in inputs.items())
        cause = plain(error)
        if re.search("Failed to allocate memory|out of memory|ALLOC_FAILED|bad_alloc", cause):
            return OutOfMemory(f"{self._device} has too little memory for {shapes}")
        # A graph has no state. If it has run other rows and memory is not short, these are at fault.
        refused = isinstance(error, InvalidArgument | ValueError) or "Unknown Category" in cause
        if refused or not (self.traits.not_warmed or re.search("alloc|memory", cause, re.IGNORECASE)):
            return InvalidInput(f"the model refused the input {shapes}: {cause}")
        return ModelError(f"the model failed on {shapes}: {cause}")


def _count_unseen(unseen: UnseenCategories, inputs: Tensors) -> None:
    unseen.count({name: array.ravel() for name, array in inputs.items()})


def _has_swapped_bytes(inputs: Tensors) -> bool:
    return any(isinstance(array, np.ndarray) and not array.dtype.isnative for array in inputs.values())


def _spec(value: Any, ranked: bool, side: str) -> TensorSpec:
    if value.type not in _DTYPES:
        hint = ("; name the outputs to keep with ", Option("outputs")) if side == "output" else ()
        raise ModelError(
            f"{side} {value.name!r}: expected a tensor of numbers, bools or strings, got {value.type}", *hint
        )
    shape = [axis if isinstance(axis, int) else None for axis in value.shape]
    return TensorSpec(value.name, _DTYPES[value.type], shape if shape or ranked else None)


def _with_rows(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [
        TensorSpec(s.name, s.dtype, (None, *s.shape[1:]) if s.shape else None).with_column(s.column)
        for s in specs
    ]
