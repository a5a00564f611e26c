"""`rowcall.predict`"""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, Unpack

import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import Selector
from rowcall.data.dataset import DataSet, ReadOptions
from rowcall.data.files import File
from rowcall.data.output.results import OutputGroups
from rowcall.data.output.writer import OutputWriter
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import BadData, InvalidInput, Option
from rowcall.jobs.scorer import Scored, Scorer
from rowcall.jobs.top_k import TopK
from rowcall.metrics import Options
from rowcall.tensors import TensorSpec, take_rows

log = logging.getLogger("rowcall")


class Written(NamedTuple):
    """`rows` includes the `bad_rows`."""

    rows: int
    bad_rows: int


def predict(
    model: object,
    data: object,
    *,
    to: str | os.PathLike[str],
    inputs: Mapping[str, Selector] | Selector | None = None,
    label: Selector | None = None,
    keep: Selector | None = None,
    on_error: str = "stop",
    cache: object = None,
    processes: bool = False,
    top_k: int | None = None,
    output: str | None = None,
    classes: Sequence[object] | str | None = None,
    progress: Callable[[int, float], object] | None = None,
    **reading: Unpack[ReadOptions],
) -> Written:
    """Write the model's outputs for each row of `data` to the file `to`, which appears only when complete.

    `inputs` maps an input to its columns, `label` is a column that must not feed the model, and `keep`
    chooses those that pass through. `top_k` writes the best `classes` in place of the `output` of scores.
    `progress` is called with the rows and the fraction done. `reading` says how to read the files.
    `processes` runs the model in worker processes.
    """
    dataset = DataSet(data, **reading)
    with JobEngine(model, processes=processes, cache=cache) as engine:
        scorer = Scorer(engine, on_error)
        plan = Plan(scorer, dataset.schema, inputs, label, keep, top_k, output, classes)
        with closing(iter(dataset.batches(plan.columns.columns))) as batches:
            written = plan.write(scorer, batches, to, dataset.files, progress)
    return announce(written, to)


class Plan:
    """Which columns go in and which come out. It is checked from a schema alone, and can be pickled."""

    def __init__(
        self,
        scorer: Scorer,
        schema: pa.Schema,
        inputs: Mapping[str, Selector] | Selector | None,
        label: Selector | None,
        keep: Selector | None,
        top_k: int | None,
        output: str | None,
        classes: Sequence[object] | str | None,
    ) -> None:
        if top_k is None and (output is not None or classes is not None):
            raise InvalidInput(
                Option("output"),
                " and ",
                Option("classes"),
                " go with ",
                Option("top_k"),
                "; to choose outputs, give ",
                Option("outputs"),
            )
        self.columns = ColumnMap(schema, scorer.signature, inputs=inputs, label=label, keep=keep)
        self.outputs: Sequence[TensorSpec] = scorer.signature.outputs
        self._top, self._keeps = None, scorer.keeps
        if top_k is not None:
            self._top = TopK(
                top_k, self.outputs, scorer.classes, Options(classes=classes).class_names, output
            )
            self.outputs = self._top.outputs
        log.info("%s", self.columns)

    def answers(self, scored: Scored) -> OutputGroups:
        """What to write. A row whose scores cannot be ranked joins `scored.errors`, or stops the job."""
        if self._top is None:
            return [(answer.rows, answer.outputs) for answer in scored.answers]
        answers = []
        for rows, outputs, _, _ in scored.answers:
            bad = self._top.unranked(outputs)
            for row in rows[bad].tolist():
                scored.errors[row] = f"{scored.batch.where(row)}: expected scores to rank, got NaN"
                if not self._keeps:
                    raise BadData(
                        f"{scored.errors[row]}. To go on past bad rows, give ", Option("on_error", "keep")
                    )
            if not bad.all():
                answers.append(
                    (rows[~bad], self._top.apply(take_rows(outputs, ~bad) if bad.any() else outputs))
                )
        return answers

    def write(
        self,
        scorer: Scorer,
        batches: Iterable[Batch],
        to: str | os.PathLike[str],
        inputs: Sequence[File] = (),
        progress: Callable[[int, float], object] | None = None,
    ) -> Written:
        rows = bad_rows = 0
        with (
            OutputWriter(to, self.columns.kept, self.outputs, inputs=inputs, errors=scorer.keeps) as writer,
            closing(scorer.score(batches, self.columns.feed)) as results,
        ):
            for scored in results:
                writer.write(scored.batch, self.answers(scored), scored.errors)
                rows, bad_rows = rows + len(scored.batch), bad_rows + len(scored.errors)
                if progress:
                    progress(rows, scored.batch.done)
        return Written(rows, bad_rows)


def announce(written: Written, to: str | os.PathLike[str]) -> Written:
    log.info("wrote %s to %s", f"{written.rows:,} row{'s' * (written.rows != 1)}", to)
    if written.bad_rows:
        log.warning("bad rows, written with their error and no outputs: %s", f"{written.bad_rows:,}")
    return written
