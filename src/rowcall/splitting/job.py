"""The steps of a split, from the model's file to a folder that has been checked."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from rowcall import host
from rowcall.backends.pipeline import PipelineModel
from rowcall.backends.pipeline import plan as plans
from rowcall.device import Device
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.graph import cut, placement, unmark_edges
from rowcall.graph.markers import DECLARE, EXPORT, markers, value_of
from rowcall.graph.seams import is_sendable
from rowcall.models.config import ModelConfig
from rowcall.models.keywords import checks_keywords
from rowcall.splitting import checking, destination
from rowcall.splitting.drawing import draw
from rowcall.splitting.original import Original
from rowcall.splitting.report import SplitReport
from rowcall.tensors import listed

NEVER_MERGE = "rowcall.never_merge"
_INLINE_BELOW = 1 << 30  # bytes of weights; an ONNX file cannot pass 2 GiB
_APART_FROM = 4096  # bytes of one weight: shape inference reads smaller ones


@checks_keywords
def split(
    model: object,
    *,
    to: str | os.PathLike[str],
    stages: int | None = None,
    at: Iterable[str] | str | None = None,
    by: str = "size",
    outputs: Iterable[str] | str | None = None,
    independence: str = "auto",
    example: object = None,
) -> SplitReport:
    """Cut an ONNX model into stages, and write them to the folder `to`, which `load` then takes.

    Give the number of `stages`, which are balanced `by` "size" or "time", or the tensors to cut `at`. A
    model with placed edges needs neither. The stages are run against the whole model on made-up rows, and
    on the `example`, before the folder appears. `outputs` and `independence` are as in `load`.
    """
    if by not in ("size", "time"):
        raise InvalidInput(Option("by"), f": expected 'size' or 'time', got {by!r}")
    names = [at] if isinstance(at, str) else list(at or ())
    if names and by == "time":
        raise InvalidInput(
            Option("by"), " balances a number of stages, and ", Option("at"), " leaves nothing to balance"
        )
    target = Path(to).expanduser()
    with destination.drafted(target) as (folder, scratch):
        original = Original(model, scratch, outputs=outputs, independence=independence, example=example)
        if original.path.parent.resolve() == target.resolve():
            raise InvalidInput(f"{original.path} lies in {target}, and would be lost: choose another folder")
        seconds = original.seconds_by_tensor(scratch) if by == "time" else None
        parts = cut(original.graph(), stages, at=names, seconds=seconds)
        _settle_types(parts, original)
        devices = [_device_text(part) for part in parts]
        written = [_write(part, folder, f"stage{number}") for number, part in enumerate(parts)]
        del parts
        host.release_memory()

        plan = plans.Plan(plans.FORMAT, written, original.facts)
        with closing(_loaded(plan, folder)) as pipeline:
            runs = checking.try_stages(pipeline, original)
            gap = checking.largest_difference(pipeline, original)
        if unsafe := [stage for stage, run in zip(written, runs, strict=True) if run.merges_wrongly]:
            for stage in unsafe:
                _forbid_merging(stage, folder)
            with closing(_loaded(plan, folder)) as pipeline:
                gap = checking.largest_difference(pipeline, original)

        for stage, device in zip(written, devices, strict=True):
            stage.device = device
        plans.write(plan, folder)
        report = SplitReport.of(plan, folder, runs, gap, original.batches()[-1])
        (folder / destination.DRAWING).write_bytes(draw(report))
    return report


def _settle_types(parts: Sequence[ir.Model], original: Original) -> None:
    """Every tensor between two stages needs a type that can be sent. The runtime knows what ONNX does not."""
    edges = [value_of(node) for p in parts for kind in (DECLARE, EXPORT) for node in markers(p.graph, kind)]
    if untyped := [value for value in edges if value.type is None]:
        types = original.types_of([value.name or "" for value in untyped])
        for value in untyped:
            value.type = ir.TensorType(types[value.name or ""])
    if unfit := {value.name: value.type for value in edges if not is_sendable(value.type)}:
        raise InvalidInput(
            f"{listed(unfit)} would cross between stages, but only tensors of NumPy's types can, and not "
            f"{next(iter(unfit.values()))}: choose other cuts"
        )


def _device_text(part: ir.Model) -> str:
    """A plan holds a device as text, which must say all that was placed."""
    device = next(iter(placement(part).values()), Device())
    with suppress(InvalidInput):
        if Device.parse(str(device)) == device:
            return str(device)
    raise InvalidInput(
        f"a plan cannot hold {device!r}: place a device of this host, as in 'cuda:1', or another host's URL "
        "alone, and choose the device when you serve the stage there"
    )


def _write(part: ir.Model, folder: Path, name: str) -> plans.Stage:
    unmark_edges(part)
    graph = part.graph
    weights = [v.const_value for g in part.graphs() for v in g.initializers.values() if v.const_value]
    apart = sum(w.nbytes for w in weights) >= _INLINE_BELOW or any(
        isinstance(weight, ir.ExternalTensor) for weight in weights
    )
    files = [f"{name}.onnx", *[f"{name}.onnx.data"] * apart]
    ir.save(
        part, folder / files[0], external_data=files[1] if apart else None, size_threshold_bytes=_APART_FROM
    )
    return plans.Stage(
        name=name,
        device="cpu",  # until it has been checked
        inputs=[value.name or "" for value in graph.inputs],
        outputs=[value.name or "" for value in graph.outputs],
        sha256={file: destination.digest(folder / file) for file in files},
    )


def _forbid_merging(stage: plans.Stage, folder: Path) -> None:
    """Give the stage an output with no row axis.

    A server sees only the stage, and might take axis 0 of its inputs for rows that it may merge and split.
    With such an output none can, whatever its version and its options.
    """
    proto = onnx.load(folder / stage.file, load_external_data=False)
    value = onnx.helper.make_tensor(NEVER_MERGE, onnx.TensorProto.FLOAT, [], [0])
    proto.graph.node.append(onnx.helper.make_node("Constant", [], [NEVER_MERGE], value=value))
    proto.graph.output.append(onnx.helper.make_tensor_value_info(NEVER_MERGE, onnx.TensorProto.FLOAT, []))
    (folder / stage.file).write_bytes(proto.SerializeToString())
    stage.sha256[stage.file] = destination.digest(folder / stage.file)


def _loaded(plan: plans.Plan, folder: Path) -> PipelineModel:
    plans.write(plan, folder)
    try:
        return PipelineModel(folder, ModelConfig())
    except ModelError as error:
        raise ModelError("a stage does not load, so nothing was written: ", error) from None
