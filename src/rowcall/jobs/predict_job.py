"""The job of `predict`: each row's outputs go to a file, or into a table."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.mapping import ColumnMap, Feed
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.data.files import File, without_query
from rowcall.data.formats import format_of
from rowcall.data.output.nested import with_nested_columns
from rowcall.data.output.results import OutputGroups, ResultTable, as_answered
from rowcall.data.output.writer import OutputWriter
from rowcall.errors import BadData, ModelError, Option, without_passwords
from rowcall.jobs.explanations import ExplainedColumns, explanations_of
from rowcall.jobs.job import Inputs, Job, ScoredByModel
from rowcall.jobs.scorer import KEEP_HINT, Scored, Scorer
from rowcall.jobs.stored_predictions import naming_classes
from rowcall.jobs.top_k import class_picker
from rowcall.metrics import Options
from rowcall.metrics.task.threshold import Threshold
from rowcall.tensors import Array, Tensors, TensorSpec, take_rows
from rowcall.tensors.explanations import asks_why
from rowcall.tensors.top_k import gives_label

log = logging.getLogger("rowcall")


class Written(NamedTuple):
    """`rows` includes the `bad_rows`."""

    rows: int
    bad_rows: int


class WrittenPart(NamedTuple):
    """What the notices count, over one part or several."""

    rows: int
    bad_rows: int
    nan_rows: int
    escaped_cells: int


@dataclass
class PredictJob(Job[WrittenPart, Written]):
    to: str | os.PathLike[str]
    inputs: Inputs
    label: Selector | None
    keep: Selector | None
    on_error: str
    top_k: int | None
    output: str | None
    classes: Sequence[object] | str | None
    #: Files that the output must not replace.
    input_files: Sequence[File] = ()
    missing_as_nan: bool = False
    escape_formulas: bool = True
    threshold: float | None = None
    positive: object = None
    scores: str = "auto"
    explain: bool = False
    reasons: int | None = None

    def __post_init__(self) -> None:
        self.explains = asks_why(self.explain, self.reasons)

    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        (scorer,), ((dataset, schema),) = scorers, schemas.items()
        columns = ColumnMap(
            schema,
            scorer.signature,
            inputs=self.inputs,
            label=self.label,
            keep=self.keep,
            missing_as_nan=self.missing_as_nan,
        )
        self.maps, self.kept = {dataset: columns}, columns.kept
        options = Options(
            output=self.output,
            classes=self.classes,
            threshold=self.threshold,
            positive=self.positive,
            scores=self.scores,
        )
        self._top = class_picker(self.top_k, scorer.signature.outputs, scorer.classes, options)
        self.outputs: Sequence[TensorSpec] = naming_classes(
            (self._top or scorer.signature).outputs,
            scorer.signature.outputs,
            options.class_names or scorer.classes,
        )
        self._has_label = gives_label(scorer.signature.outputs, scorer.classes)
        if self.explains:
            why = explanations_of(scorer, columns, self._top if isinstance(self._top, Threshold) else None)
            format, _ = format_of(without_query(os.fspath(self.output_path(0))))
            typed = format is None or not format.is_text
            self._explained = ExplainedColumns(why, schema, self.explain, self.reasons, typed=typed)
            self.outputs = [*self.outputs, *self._explained.specs]
        self._names = schema.names
        log.info("%s", columns)
        self._say_order_of_classes()

    def _say_order_of_classes(self) -> None:
        """The names probabilities_0, probabilities_1 and so on do not tell."""
        for spec in self.outputs:
            classes = spec.column.categories
            if spec.shape == (None, len(classes)) and classes != tuple(range(len(classes))):
                log.info("the classes of %r, in order: %s", spec.name, name_list(list(map(str, classes))))

    def feed(self, batch: Batch) -> Feed:
        lost = batch.left_out
        if lost and self.keep is not None:
            kept = ColumnNames([*self._names, *lost]).select(
                [] if self.keep == "" else self.keep, Option("keep")
            )
            lost = tuple(name for name in lost if name in kept)
        if lost:
            raise BadData(
                f"{batch.source}: the output would lose {name_list(lost)}, which the first rows of the data "
                "do not have. Give all rows the same columns, or name those to pass through with ",
                Option("keep"),
            )
        return super().feed(batch)

    def output_path(self, part: int) -> str | os.PathLike[str]:
        return self.to

    def part_like(self) -> str | None:
        """For a part of a folder: the file whose readers it gets."""
        return None

    def collect(self, results: Iterable[ScoredByModel], part: int) -> WrittenPart:
        rows = bad_rows = nan_rows = 0
        with OutputWriter(
            self.output_path(part),
            self.kept,
            self.outputs,
            inputs=self.input_files,
            errors=self.on_error == "keep",
            escape_formulas=self.escape_formulas,
            is_part=self.output_path(part) != self.to,
            access_of=self.part_like(),
        ) as writer:
            for (scored,) in results:
                answers = self.outputs_of(scored)
                writer.write(scored.batch, answers, scored.errors)
                rows, bad_rows = rows + len(scored.batch), bad_rows + len(scored.errors)
                nan_rows += count_nan_rows(answers)
        return WrittenPart(rows, bad_rows, nan_rows, writer.escaped)

    def outputs_of(self, scored: Scored) -> OutputGroups:
        """What to write. A row with NaN among its class scores is added to `scored.errors`, or raises."""
        if self._top is None and not self._has_label and not self.explains:
            return [(group.rows, group.outputs) for group in scored.groups]
        groups = []
        for rows, outputs, _, _ in scored.groups:
            bad = (
                self._top.nan_rows(outputs) if self._top else _nan_rows(outputs, len(rows)) & self._has_label
            )
            for row in rows[bad].tolist():
                scored.errors[row] = f"{scored.batch.where(row)}: expected scores to rank, got NaN"
                if self.on_error != "keep":
                    raise BadData(scored.errors[row], *KEEP_HINT)
            if not bad.all():
                good = take_rows(outputs, ~bad) if bad.any() else outputs
                answers = good if self._top is None else good | self._top.apply(good)
                if self.explains:
                    answers = self._explained(scored, rows[~bad], answers)
                groups.append((rows[~bad], answers))
        return groups

    def merge(self, a: WrittenPart, b: WrittenPart) -> WrittenPart:
        return WrittenPart(*map(sum, zip(a, b, strict=True)))

    def finish(self, total: WrittenPart) -> Written:
        log.info(
            "wrote %s to %s", f"{total.rows:,} row{'s' * (total.rows != 1)}", without_passwords(str(self.to))
        )
        if total.bad_rows:
            log.warning("bad rows, written with their error and no outputs: %s", f"{total.bad_rows:,}")
        report_nan_rows(total.nan_rows)
        if total.escaped_cells:
            log.warning(
                "cells that got an apostrophe in front, so that a spreadsheet does not run them: %s. To "
                "write them as they are, give %s",
                f"{total.escaped_cells:,}",
                Option("escape_formulas", False),
            )
        return Written(total.rows, total.bad_rows)


class TableJob(PredictJob):
    """Gathers the rows in `table`, in place of a file."""

    def collect(self, results: Iterable[ScoredByModel], part: int) -> WrittenPart:
        pieces = []
        for (scored,) in results:
            # Only the columns that pass through stay in memory.
            batch = replace(scored.batch, columns=scored.batch.columns.select(self.kept.names))
            pieces.append((batch, self.outputs_of(scored), scored.errors))
        answers = [group for _, groups, _ in pieces for group in groups]
        outputs = [as_answered(spec, answers) for spec in self.outputs]
        result = ResultTable(self.kept, outputs, errors=self.on_error == "keep")
        tables = [pa.Table.from_batches([result.rows(*piece)]) for piece in pieces]
        try:
            empty = pa.Table.from_batches([], result.schema)
            table = pa.concat_tables([empty, *tables], promote_options="default")
        except pa.ArrowException as error:
            raise ModelError(f"an output changed its type or rank: {error}") from None
        self.table = with_nested_columns(table)
        return WrittenPart(
            len(self.table), sum(len(errors) for *_, errors in pieces), count_nan_rows(answers), 0
        )

    def finish(self, total: WrittenPart) -> Written:
        if total.bad_rows:
            log.warning("bad rows, returned with their error and no outputs: %s", f"{total.bad_rows:,}")
        report_nan_rows(total.nan_rows)
        return Written(total.rows, total.bad_rows)


def _nan_rows(outputs: Tensors, count: int) -> Array:
    rows = np.zeros(count, bool)
    for array in outputs.values():
        if array.dtype.kind == "f" and (gaps := np.isnan(array)).any():
            rows |= gaps.reshape(count, -1).any(axis=1)
    return rows


def count_nan_rows(answers: OutputGroups) -> int:
    return sum(int(np.count_nonzero(_nan_rows(outputs, len(rows)))) for rows, outputs in answers)


def report_nan_rows(count: int) -> None:
    if count:
        log.warning(
            "rows with NaN in an output: %s. Look for NaN or infinity in those rows' inputs",
            f"{count:,}",
        )
