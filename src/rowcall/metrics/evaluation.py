"""The running state of one model's evaluation."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rowcall.errors import BadData, InvalidInput, Option
from rowcall.metrics.accumulators.groups import in_reading_order, split_rows
from rowcall.metrics.accumulators.tallies import USER_METRIC, Tallies, TallyKey, UserMetric, WorstRows, feed
from rowcall.metrics.formulas import Formula, MetricValue, Scope, by_name, default_names, formula
from rowcall.metrics.options import Options
from rowcall.metrics.report.page import MOST_CURVES, Figures, figures
from rowcall.metrics.report.report import Report
from rowcall.metrics.report.significance import wilson_interval
from rowcall.metrics.task.labels import Label, sort_labels, value_list
from rowcall.metrics.task.reader import CheckedBatch, OutputReader, good_batches
from rowcall.metrics.task.task import CLASSES, LOGITS, PROBABILITIES, VALUES, Task
from rowcall.tensors import Array, Tensors, TensorSpec
from rowcall.text import quoted

log = logging.getLogger("rowcall")

MOST_GROUPS = 10_000


class Evaluation:
    """Takes batches of outputs and labels, merges with others of the same options, and gives a `Report`.

    It pickles, and the report has the same bits however the rows were batched, sharded and merged.
    `classes` are the model's own. `page` also gathers what `Report.html` draws. One thread at a time.
    """

    def __init__(
        self,
        outputs: Sequence[TensorSpec],
        classes: Sequence[object] | None = None,
        options: Options | None = None,
        *,
        page: bool = False,
    ) -> None:
        options = options or Options()
        self.skipped = 0  # A job adds the rows that it drops itself.
        self._page = page
        self._named = by_name(options.metrics)
        self._own = {name: m for name, m in self._named.items() if not isinstance(m, Formula)}
        kinds = {m.kind for m in self._named.values() if isinstance(m, Formula)}
        self.reader = OutputReader(outputs, classes, options, kinds if self._named else None)
        if task := self.reader.task_from_signature(label_width=1):
            self._check(task)
        # Each row is tallied once, under its (data set, group). Every reported set is a merge of those.
        self._cells: defaultdict[tuple[str | None, Any], Tallies] = defaultdict(Tallies)
        self._keys_cache: dict[tuple[str, ...], list[TallyKey]] = {}
        self._grouped = False
        self._for_page = Tallies()
        self._worst: defaultdict[str, WorstRows] = defaultdict(WorstRows)

    def update(
        self,
        outputs: Tensors,
        labels: Array,
        *,
        groups: Array | None = None,
        dataset: str | None = None,
        source: str = "",
        positions: Array | int | None = None,
        skip_bad: bool = False,
    ) -> None:
        """Count a batch. A bad row raises `BadRow` with nothing counted, or with `skip_bad` is left out.

        `source` and `positions` (each row's number there, or the first's) name the worst rows.
        """
        if groups is not None and (len(groups) != len(labels) or groups.size != len(labels)):
            raise InvalidInput(
                Option("by"), f": expected one value for each of {len(labels)} rows, got {groups.size}"
            )
        batches, kept = good_batches([self.reader], [outputs], labels, skip_bad)
        if batches:
            places = row_numbers(self.reader.rows + self.skipped if positions is None else positions, kept)
            self.count(batches[0], None if groups is None else groups[kept], dataset, source, places)
        self.skipped += len(labels) - len(kept)

    def count(
        self, batch: CheckedBatch, groups: Array | None, dataset: str | None, source: str, places: Array
    ) -> None:
        """The second half of `update`, for a batch that this evaluation's reader has checked."""
        task = batch.task
        if self.reader.task is None:
            self._check(task)
        self.reader.observe(batch)
        keys = self._keys(task)
        feeds = {key: feed(key, batch, self._own) for key in keys}
        self._grouped |= groups is not None
        for group, rows, size in split_rows(groups, batch.rows):
            self._cells[dataset, group].add(feeds, rows, size)
        self._check_groups()
        if self._page:
            drawn = {
                key
                for interpretation in self.reader.interpretations
                for key in _page_keys(task, interpretation)
            }
            feeds = {key: feed(key, batch, self._own) for key in drawn - set(keys)}
            self._for_page.add(feeds, slice(None), batch.rows)
            for interpretation in self.reader.interpretations:
                view = batch.view(interpretation)
                self._worst[interpretation].add(view.severity, source, places, view.describe)

    def merge(self, other: "Evaluation") -> "Evaluation":
        """Add the rows of `other`, which is not changed. Returns this object, for use in a reduce."""
        if (list(self._named), self._page) != (list(other._named), other._page):
            raise InvalidInput("expected to merge evaluations of the same metrics")
        self.reader.merge(other.reader)
        self.skipped += other.skipped
        self._grouped |= other._grouped
        for place, tallies in other._cells.items():
            self._cells[place].merge(tallies)
        self._check_groups()
        self._for_page.merge(other._for_page)
        for interpretation, worst in other._worst.items():
            self._worst[interpretation].merge(worst)
        return self

    def report(self) -> Report:
        task, interpretations = self.reader.task, self.reader.interpretations
        if task is None:
            raise no_rows(self.skipped)
        interpretation = interpretations[0] if interpretations else ""
        self.reader.sanity_checks.check(task, interpretation)
        whole = _merged(self._cells.values())
        tallies = whole.by_key | self._for_page.by_key
        scope = (
            _scope(task, whole.rows, tallies)
            if interpretation not in ("", VALUES)
            else Scope(whole.rows, (), None)
        )
        by_dataset, by_group = defaultdict(list), defaultdict(list)
        for (dataset, group), cell in self._cells.items():
            if dataset is not None:
                by_dataset[dataset].append(cell)
            if self._grouped:
                by_group[group].append(cell)

        def parts(cells: dict[Any, list[Tallies]]) -> dict[Any, Report]:
            return {name: self._part(task, _merged(cells[name]), scope) for name in in_reading_order(cells)}

        report = self._part(task, whole, scope)
        notes = self.reader.notes()
        if scope.positive is not None:
            cut = task.options.threshold
            rule = "" if cut is None else f", predicted from a probability of {cut:g} up"
            notes.append(f"The positive class is {quoted(scope.positive)}{rule}.")
        for name, metric in self._named.items():
            if isinstance(metric, Formula) and (why := metric.cannot_fail(len(scope.classes))):
                notes.append(f"{name} {why}.")
                log.warning("%s %s", name, why)
        if self.skipped:
            notes.append(f"Bad rows left out: {self.skipped:,}.")
        return replace(
            report,
            skipped=self.skipped,
            notes=(*notes, *report.notes),
            groups=parts(by_group),
            datasets=parts(by_dataset),
            _figures=self._figures(task, interpretation, scope, tallies) if self._page else None,
        )

    def _keys(self, task: Task) -> list[TallyKey]:
        """The tallies that the metrics need under the interpretations that are still possible."""
        interpretations = tuple(self.reader.interpretations)
        if interpretations not in self._keys_cache:
            keys = [TallyKey(USER_METRIC, name) for name in self._own]
            for interpretation in interpretations:
                for metric in self._formulas(task, interpretation).values():
                    keys += metric.keys(task, interpretation)
            self._keys_cache[interpretations] = list(dict.fromkeys(keys))
        return self._keys_cache[interpretations]

    def _formulas(self, task: Task, interpretation: str) -> dict[str, Formula]:
        if not self._named:
            return {name: formula(name) for name in default_names(task, interpretation)}
        kind = VALUES if interpretation == VALUES else CLASSES
        return {name: m for name, m in self._named.items() if isinstance(m, Formula) and m.kind == kind}

    def _check(self, task: Task) -> None:
        for name, metric in self._named.items():
            if isinstance(metric, Formula) and task.multilabel and name not in ("accuracy", "confusion"):
                raise InvalidInput(
                    Option("metrics"),
                    f": expected accuracy or confusion for several labels a row, got {name!r}",
                )
            if isinstance(metric, Formula) and metric.needs_scores:
                task.require_scores(f"the metric {name!r}")

    def _check_groups(self) -> None:
        if len(self._cells) > MOST_GROUPS and len({group for _, group in self._cells}) > MOST_GROUPS:
            raise InvalidInput(
                Option("by"), f": expected a column of at most {MOST_GROUPS:,} different values, got more"
            )

    def _part(self, task: Task, tallies: Tallies, scope: Scope) -> Report:
        scope = scope._replace(rows=tallies.rows)
        interpretations = self.reader.interpretations
        outcomes = {}
        for name, metric in (self._named or self._formulas(task, interpretations[0])).items():
            if isinstance(metric, Formula):
                keys = metric.keys(task, VALUES if metric.kind == VALUES else interpretations[0])
                outcomes[name] = metric.compute(scope, *(tallies.by_key[key] for key in keys))
            else:
                tally = tallies.by_key[TallyKey(USER_METRIC, name)]
                outcomes[name] = MetricValue(
                    tally.result() if isinstance(tally, UserMetric) else tally.sum.mean(scope.rows)
                )
        remarks = {name: outcome.remark for name, outcome in outcomes.items() if outcome.remark}
        undefined = {name: remark for name, remark in remarks.items() if outcomes[name].value is None}
        has_accuracy = "accuracy" in outcomes and "accuracy" not in self._own
        return Report(
            rows=scope.rows,
            metrics={name: outcome.value for name, outcome in outcomes.items()},
            undefined=undefined,
            error_bounds={name: o.error_bound for name, o in outcomes.items() if o.error_bound},
            accuracy_interval=wilson_interval(outcomes["accuracy"].value, scope.rows)
            if has_accuracy
            else None,
            classes=scope.classes,
            positive=scope.positive,
            scores=interpretations[0] if interpretations[:1] in ([PROBABILITIES], [LOGITS]) else None,
            notes=tuple(
                f"{name}{' is undefined' * (name in undefined)}: {r}." for name, r in remarks.items()
            ),
        )

    def _figures(
        self, task: Task, interpretation: str, scope: Scope, tallies: dict[TallyKey, Any]
    ) -> Figures:
        drawn = {key.measure: tallies[key] for key in _page_keys(task, interpretation)}
        size = "Absolute error" if interpretation == VALUES else "Log loss" if task.score_output else ""
        return figures(
            scope.classes, drawn.get("pairs"), drawn.get("curves"), self._worst[interpretation].listed(), size
        )


def no_rows(skipped: int) -> BadData:
    return BadData(f"no rows to judge: {f'all {skipped:,} were bad' if skipped else 'the data is empty'}")


def row_numbers(positions: Array | int, kept: Array) -> Array:
    numbers: Array = positions[kept] if isinstance(positions, np.ndarray) else kept + positions
    return numbers


def _page_keys(task: Task, interpretation: str) -> list[TallyKey]:
    if interpretation in ("", VALUES):
        return []
    measures = ["pairs", "curves"] if 0 < len(task.curve_codes) <= MOST_CURVES else ["pairs"]
    return [TallyKey(task.shared(measure, interpretation), measure) for measure in measures]


def _scope(task: Task, rows: int, tallies: dict[TallyKey, Any]) -> Scope:
    if task.classes is not None:
        return Scope(rows, tuple(task.classes.names), task.positive)
    if (pairs := tallies.get(TallyKey(CLASSES, "pairs"))) is None:
        return Scope(rows, (), task.positive)
    seen: list[Label] = sort_labels({name for pair in pairs.counts for name in pair})
    if task.positive is not None and task.positive not in seen and len(seen) > 1:
        raise InvalidInput(Option("positive"), f": expected one of {value_list(seen)}, got {task.positive!r}")
    return Scope(rows, tuple(seen), seen[1] if task.positive is None and len(seen) == 2 else task.positive)


def _merged(cells: Iterable[Tallies]) -> Tallies:
    whole = Tallies()
    for cell in cells:
        whole.merge(cell)
    return whole
