"""The stages as they were written, run beside the whole model's answers."""

from dataclasses import dataclass
from time import perf_counter

from rowcall.backends.pipeline import PipelineModel
from rowcall.backends.pipeline.stages import LoadedStage
from rowcall.checks.closeness import OTHER_FUSION, Tolerance, compare, difference
from rowcall.errors import ModelError, RowcallError
from rowcall.models.model import call
from rowcall.models.verdict import from_inputs
from rowcall.splitting.original import Original
from rowcall.tensors import Tensors, misaligned, row_count

_TIMED_RUNS = 3
_ENOUGH = 0.2  # seconds: a longer run is timed once


@dataclass(frozen=True)
class StageRun:
    """One stage on the last sample."""

    seconds: float
    outputs: Tensors
    merges_wrongly: bool  # whether a server of it alone might merge or split requests, and must not


def try_stages(pipeline: PipelineModel, original: Original) -> list[StageRun]:
    flows = original.batches()
    independent = original.facts.independence == "independent"
    counts = [row_count(flow) for flow in flows] if independent else []
    runs = []
    for stage in pipeline.stages:
        for flow in flows:
            try:
                seconds, outputs = _timed(stage, flow, _TIMED_RUNS if flow is flows[-1] else 1)
            except RowcallError as error:
                raise _refusal(f"they fail on an input that it runs: {error}") from None
            flow |= outputs
        # Axis 0 is known to count rows only where it followed them at two batch sizes.
        edges = (*stage.plan.inputs, *stage.plan.outputs)
        follows = len(set(counts)) > 1 and not any(
            misaligned({name: flow[name] for name in edges}, rows)
            for flow, rows in zip(flows, counts, strict=True)
        )
        safe = from_inputs(stage.model.signature) or (follows and stage.model.independence == "independent")
        runs.append(StageRun(seconds, outputs, not safe))
    return runs


def largest_difference(pipeline: PipelineModel, original: Original) -> float | None:
    """The largest difference from the whole model. None for a random one, whose values must differ."""
    gaps, tolerance = [0.0], _tolerance(pipeline)
    for sample, expected in zip(original.samples, original.answers, strict=True):
        try:
            got = call(pipeline, sample)
        except RowcallError as error:
            raise _refusal(f"they fail on an input that it runs: {error}") from None
        for name, array in expected.items():
            if got[name].dtype != array.dtype or got[name].ndim != array.ndim:
                raise _refusal(f"output {name!r} has another type or rank")
            if not original.facts.random:
                if how := difference(array, got[name], tolerance):
                    raise _refusal(f"output {name!r} {how}")
                gaps.append(float(compare(array, got[name], tolerance).sizes.max(initial=0)))
    return None if original.facts.random else max(gaps)


def _tolerance(pipeline: PipelineModel) -> Tolerance:
    """The tolerance of the narrowest float that crosses: uncut, the runtime may have kept it wider."""
    made = {name for stage in pipeline.stages for name in stage.plan.outputs}
    made -= {spec.name for spec in pipeline.signature.inputs}
    crossing = (s.dtype for stage in pipeline.stages for s in stage.model.signature.inputs if s.name in made)
    return OTHER_FUSION.no_finer_than(min((d.itemsize for d in crossing if d.kind == "f"), default=8))


def _timed(stage: LoadedStage, tensors: Tensors, runs: int) -> tuple[float, Tensors]:
    times: list[float] = []
    while True:
        began = perf_counter()
        outputs = stage.run(tensors)
        times.append(perf_counter() - began)
        if len(times) == runs or sum(times) > _ENOUGH:
            return min(times), outputs


def _refusal(problem: str) -> ModelError:
    return ModelError(
        f"the stages do not match the whole model, so nothing was written: {problem}. Choose other cuts"
    )
