"""The report of a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rowcall.backends.pipeline.plan import Plan
from rowcall.splitting.checking import StageRun
from rowcall.tensors import Tensors, shape_text
from rowcall.text import printable


@dataclass(frozen=True)
class StageReport:
    name: str
    device: str
    size: int  # bytes on disk
    seconds: float  # for the sample, on this machine's CPU
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    crossing: tuple[str, ...]  # the outputs that later stages read


@dataclass(frozen=True)
class SplitReport:
    stages: tuple[StageReport, ...]
    difference: float | None  # the largest from the whole model's outputs; None if it is random
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tensors: dict[str, str]  # the type, shape and size of each edge of a stage, for the sample

    @classmethod
    def of(
        cls, plan: Plan, folder: Path, runs: Sequence[StageRun], difference: float | None, sample: Tensors
    ) -> "SplitReport":
        stages, arrays = [], dict(sample)
        for index, (stage, run) in enumerate(zip(plan.stages, runs, strict=True)):
            later = {name for other in plan.stages[index + 1 :] for name in other.inputs}
            size = sum((folder / file).stat().st_size for file in stage.sha256)
            crossing = tuple(name for name in stage.outputs if name in later)
            edges = tuple(stage.inputs), tuple(stage.outputs), crossing
            stages.append(StageReport(stage.name, stage.device, size, run.seconds, *edges))
            arrays |= run.outputs
        tensors = {
            name: f"{'str' if a.dtype.hasobject else a.dtype} {shape_text(a.shape)}, {size_text(a.nbytes)}"
            for name, a in arrays.items()
        }
        inputs, outputs = (tuple(t.name for t in side) for side in (plan.model.inputs, plan.model.outputs))
        return cls(tuple(stages), difference, inputs, outputs, tensors)

    def figures(self, stage: StageReport) -> str:
        size, seconds = sum(s.size for s in self.stages), sum(s.seconds for s in self.stages)
        return (
            f"{size_text(stage.size)} ({stage.size / size:.0%}), "
            f"{stage.seconds * 1000:,.2f} ms ({stage.seconds / seconds:.0%})"
        )

    def __str__(self) -> str:
        lines = [f"input   {printable(name)}: {self.tensors[name]}" for name in self.inputs]
        for stage in self.stages:
            lines.append(f"{stage.name}  {self.figures(stage)}, on {printable(stage.device)}")
            for name in stage.outputs:
                role = "crosses" if name in stage.crossing else "output "
                lines.append(f"        {role} {printable(name)}: {self.tensors[name]}")
        if self.difference is None:
            lines.append(
                "The stages run. The model is random, so their values were not compared with its own."
            )
        elif self.difference:
            lines.append(f"The stages match the whole model to within {self.difference:.2g}.")
        else:
            lines.append("The stages match the whole model exactly.")
        return "\n".join(lines)


def size_text(size: int) -> str:
    power = min(3, (len(str(size)) - 1) // 3)
    return f"{size / 1000**power:,.1f} {' kMG'[power]}B" if power else f"{size} B"
