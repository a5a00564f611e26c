"""The running state of one model's evaluation."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rowcall.errors import BadData, InvalidInput, Option
from rowcall.metrics.accumulators.groups import MOST_GROUPS, check_groups, in_reading_order, split_rows
from rowcall.metrics.accumulators.importance import Importance
from rowcall.metrics.accumulators.tallies import (
    USER_METRIC,
    Tallies,
    TallyKey,
    UserMetric,
    ValuesByNumber,
    WorstRows,
    feed,
)
from rowcall.metrics.formulas.breakdowns import by_class, operating_points
from rowcall.metrics.formulas.names import Formula
from rowcall.metrics.formulas.selection import Selection
from rowcall.metrics.formulas.value import MetricValue, Scope
from rowcall.metrics.options import Options
from rowcall.metrics.report.figures import MOST_CURVES, figures, row_list
from rowcall.metrics.report.page import Figures
from rowcall.metrics.report.report import COUNTS, Report
from rowcall.metrics.requirements import requirements
from rowcall.metrics.task.labels import Label, sort_labels, value_list
from rowcall.metrics.task.reader import CheckedBatch, OutputReader, good_batches
from rowcall.metrics.task.row_roles import RowRoles
from rowcall.metrics.task.task import CLASSES, LOGITS, PROBABILITIES, RANKS, VALUES, Task
from rowcall.metrics.task.threshold import with_threshold
from rowcall.tensors import Array, Tensors, TensorSpec
from rowcall.text import quoted

log = logging.getLogger("rowcall")


class Evaluation:
    """Takes batches of outputs and labels, merges with others of the same options, and gives a `Report`.

    It pickles, and the report has the same bits however the rows were batched, sharded and merged.
    `classes` are the model's own. `page` also gathers what `Report.html` draws. `by` names the grouping
    columns, and `also` metrics to add to the default or named ones. One thread at a time.
    `explained` has the columns and the scale of the `contributions` that `update` gets.
    """

    def __init__(
        self,
        outputs: Sequence[TensorSpec],
        classes: Sequence[object] | None = None,
        options: Options | None = None,
        *,
        page: bool = False,
        by: Sequence[str] = (),
        also: Sequence[str] = (),
        explained: tuple[Sequence[str], str] | None = None,
    ) -> None:
        options = options or Options()
        self.skipped = 0  # A job adds the rows that it drops itself.
        self.has_intervals = True  # A job that repeats rows turns them off: a repeat is no new evidence.
        self._page, self._by = page, tuple(by)
        self._requirements = requirements(options.require)
        also = [*also, *(each.name for each in self._requirements if each.name not in COUNTS)]
        self._metrics = Selection(outputs, classes, options, also)
        self.reader = OutputReader(outputs, classes, self._metrics.options, self._metrics.kinds)
        if task := self.reader.task_from_signature(label_width=1):
            self._metrics.check(task, label_known=False)
        self._thresholds = None
        if self._metrics.own and options.threshold is not None:
            self._thresholds = OutputReader(outputs, classes, self._metrics.options, {CLASSES})
        # Each row is tallied once, under its (data set, group). Every reported set is a merge of those.
        self._cells: defaultdict[tuple[str | None, Any], Tallies] = defaultdict(Tallies)
        self._keys_cache: dict[tuple[str, ...], list[TallyKey]] = {}
        self._grouped, self._importance = False, explained and Importance(*explained)
        self._for_page = Tallies()
        self._worst: defaultdict[str, WorstRows] = defaultdict(WorstRows)

    def update(
        self,
        outputs: Tensors,
        labels: Array,
        *,
        groups: Array | None = None,
        weights: Array | None = None,
        queries: Array | None = None,
        dataset: str | None = None,
        source: str = "",
        positions: Array | int | None = None,
        values: ValuesByNumber | None = None,
        contributions: Array | None = None,
        skip_bad: bool = False,
    ) -> None:
        """Count a batch. A bad row raises `BadRow` with nothing counted, or with `skip_bad` is left out.

        `source` and `positions` (each row's number there, or the first's) name the worst rows, and `values`
        gives the texts to show for the row with a number.
        """
        roles = RowRoles(groups, weights, queries)
        batches, kept, roles = good_batches([self.reader], [outputs], labels, skip_bad, roles)
        if batches:
            places = row_numbers(self.reader.rows + self.skipped if positions is None else positions, kept)
            self.count(
                batches[0], roles.groups, dataset, source, places, roles.weights, roles.queries, values
            )
            if self._importance and contributions is not None:
                self._importance.add(contributions[kept], roles.weights)
        self.skipped += len(labels) - len(kept)

    def count(
        self,
        batch: CheckedBatch,
        groups: Array | None,
        dataset: str | None,
        source: str,
        places: Array,
        weights: Array | None = None,
        queries: Array | None = None,
        values: ValuesByNumber | None = None,
    ) -> None:
        """The second half of `update`, for a batch that this evaluation's reader has checked."""
        task, own = batch.task, self._metrics.own
        if self.reader.task is None:
            self._metrics.check(task, label_known=True)
        self.reader.observe(batch)
        keys = self._keys(task)
        for_own = with_threshold(batch, self._thresholds) if self._thresholds else batch
        feeds = {
            key: feed(key, for_own if key.interpretation == USER_METRIC else batch, own, queries)
            for key in keys
        }
        self._grouped |= groups is not None
        for group, rows, size in split_rows(groups, batch.rows):
            self._cells[dataset, group].add(feeds, rows, size, weights)
        self._check_groups()
        if self._page:
            drawn = {key for each in self.reader.interpretations for key in _page_keys(task, each)}
            feeds = {key: feed(key, batch, own, None) for key in drawn - set(keys)}
            self._for_page.add(feeds, slice(None), batch.rows, weights)
            for interpretation in self.reader.interpretations:
                view = batch.view(interpretation)
                sizes = view.severity if weights is None else view.severity * (weights > 0)
                self._worst[interpretation].add(sizes, source, places, view.describe, values)

    def merge(self, other: "Evaluation") -> "Evaluation":
        """Add the rows of `other`, which is not changed. Returns this object, for use in a reduce."""
        if (self._metrics.identity, self._page) != (other._metrics.identity, other._page):
            raise InvalidInput("expected to merge evaluations of the same metrics")
        self.reader.merge(other.reader)
        self.skipped += other.skipped
        self._grouped |= other._grouped
        for place, tallies in other._cells.items():
            self._cells[place].merge(tallies)
        self._check_groups()
        self._for_page.merge(other._for_page)
        if self._importance and other._importance:
            self._importance.merge(other._importance)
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
        if not whole.weights.total:
            raise BadData("no rows to judge: every weight is 0")
        tallies = whole.by_key | self._for_page.by_key
        if any(k.interpretation in (PROBABILITIES, LOGITS) or k.measure in ("top", "gain") for k in tallies):
            self.reader.sanity_checks.check_scores(task, self.reader.rows)
        if interpretation == LOGITS and any(key.interpretation == LOGITS for key in tallies):
            self.reader.check_logits()
        scope = _scope(task, tallies) if interpretation not in ("", VALUES) else Scope((), None)
        by_dataset, by_group = defaultdict(list), defaultdict(list)
        for (dataset, group), own in self._cells.items():
            if dataset is not None:
                by_dataset[dataset].append(own)
            if self._grouped:
                by_group[group].append(own)

        def parts(cells: dict[Any, list[Tallies]]) -> dict[Any, Report]:
            return {name: self._part(task, _merged(cells[name]), scope) for name in in_reading_order(cells)}

        report = self._part(task, whole, scope)
        report = replace(
            report,
            skipped=self.skipped,
            notes=(*self._notes(task, scope, whole), *report.notes),
            groups=parts(by_group),
            datasets=parts(by_dataset),
            by=self._by,
        )
        if importance := self._importance:
            report = replace(report, importance=importance.means(whole.weights.total), scale=importance.scale)
        scope = scope._replace(weight=whole.weights.total)
        # Without a page, these are the ones that the metrics needed.
        found = {key.measure: tallies[key] for key in _page_keys(task, interpretation) if key in tallies}
        if counts := found.get("pairs") or found.get("indicators"):
            report = replace(report, by_class=by_class(scope, counts, task.options.weight is not None))
        if counts and "curves" in found and task.positive is not None:
            (curve,) = found["curves"].by_code.values()
            points = (
                operating_points(scope, task, interpretation, curve, counts) if curve.has_both_sides else ()
            )
            report = replace(report, operating_points=points)
        return replace(
            report,
            notes=(*report.notes, *(note for each in report._parts() for note in each.notes())),
            requirements=[each.judge(report, report.groups, Report._value) for each in self._requirements],
            _figures=self._figures(task, interpretation, scope, found, tallies) if self._page else None,
        )

    def _notes(self, task: Task, scope: Scope, whole: Tallies) -> list[str]:
        notes, options = self.reader.notes(), task.options
        if scope.positive is not None:
            cut = options.threshold
            rule = "" if cut is None else f", predicted from a probability of {cut:g} up"
            notes.append(f"The positive class is {quoted(scope.positive)}{rule}.")
        if task.multilabel and task.label_output is None:
            cut = 0.5 if options.threshold is None else options.threshold
            notes.append(f"A label is predicted from a probability of {cut:g} up (the threshold option).")
        if queries := self._queries(whole.by_key):
            notes.append(
                f"The rows of each of {len(queries.names):,} queries, named by {quoted(options.query)}, are "
                f"ranked by {task.value_output!r}{' of the second class' * (task.width == 2)}, highest first."
            )
        if options.weight is not None:
            total = float(whole.weights.total)
            notes.append(f"Rows are weighted by {quoted(options.weight)}, which adds up to {total:,.10g}.")
        for name, metric in self._metrics.of(self.reader).items():
            if (
                name in self._metrics.asked
                and isinstance(metric, Formula)
                and (why := metric.cannot_fail(len(scope.classes)))
            ):
                notes.append(f"{name} {why}.")
                log.warning("%s %s", name, why)
        return [*notes, f"Bad rows left out: {self.skipped:,}."] if self.skipped else notes

    def _queries(self, tallies: dict[TallyKey, Any]) -> Any:
        """The tally of the first metric of queries, if there is one."""
        order = self.reader.interpretations_for(RANKS)[0], "queries"
        return next((tally for key, tally in tallies.items() if key[:2] == order), None)

    def _keys(self, task: Task) -> list[TallyKey]:
        """The tallies that the metrics need under the interpretations that are still possible."""
        state = (*self.reader.interpretations, *self.reader.interpretations_for(RANKS))
        if state not in self._keys_cache:
            keys = [TallyKey(USER_METRIC, name) for name in self._metrics.own]
            for metric in self._metrics.formulas(self.reader):
                for interpretation in self.reader.interpretations_for(metric.kind):
                    keys += metric.keys(task, interpretation)
            self._keys_cache[state] = list(dict.fromkeys(keys))
        return self._keys_cache[state]

    def _check_groups(self) -> None:
        if len(self._cells) > MOST_GROUPS:
            check_groups({group for _, group in self._cells})

    def _part(self, task: Task, tallies: Tallies, scope: Scope) -> Report:
        scope = scope._replace(weight=tallies.weights.total, effective_rows=tallies.weights.effective_rows)
        interpretations = self.reader.interpretations
        outcomes = {}
        for name, metric in self._metrics.of(self.reader).items():
            if not scope.weight:
                outcomes[name] = MetricValue(None, "every weight is 0")
            elif isinstance(metric, Formula):
                keys = metric.keys(task, self.reader.interpretations_for(metric.kind)[0])
                outcomes[name] = metric.compute(scope, *(tallies.by_key[key] for key in keys))
            else:
                tally = tallies.by_key[TallyKey(USER_METRIC, name)]
                outcomes[name] = MetricValue(
                    tally.result() if isinstance(tally, UserMetric) else tally.sum.mean(scope.weight)
                )
        remarks = {name: outcome.remark for name, outcome in outcomes.items() if outcome.remark}
        undefined = {name: remark for name, remark in remarks.items() if outcomes[name].value is None}
        intervals = {
            name: outcome.interval
            for name, outcome in outcomes.items()
            if outcome.interval and self.has_intervals
        }
        built_in = [name for name in outcomes if name not in self._metrics.own]
        return Report(
            rows=tallies.rows,
            metrics={name: outcome.value for name, outcome in outcomes.items()},
            undefined=undefined,
            remarks={name: remark for name, remark in remarks.items() if name not in undefined},
            error_bounds={name: o.error_bound for name, o in outcomes.items() if o.error_bound},
            accuracy_interval=intervals.get("accuracy"),
            intervals=intervals,
            classes=scope.classes,
            positive=scope.positive,
            scores=interpretations[0] if interpretations[:1] in ([PROBABILITIES], [LOGITS]) else None,
            notes=tuple(
                f"{name}{' is undefined' * (name in undefined)}: {r}." for name, r in remarks.items()
            ),
            _tabular=[name for name in built_in if isinstance(outcomes[name].value, list)],
        )

    def _figures(
        self,
        task: Task,
        interpretation: str,
        scope: Scope,
        drawn: dict[str, Any],
        tallies: dict[TallyKey, Any],
    ) -> Figures:
        if queries := self._queries(tallies):
            drawn = drawn | {"queries": queries}
        worst, facts = self._worst[interpretation], list[dict[str, object]]()
        for row in worst.listed():
            if interpretation == VALUES:
                facts.append({"Label": row.first, "Predicted": row.second, "Absolute error": row.size})
            else:
                loss = row.size if task.score_output else ""
                facts.append({"Label": str(row.first), "Predicted": str(row.second), "Log loss": loss})
        return figures(scope, drawn, row_list("Worst rows", worst.listed(), facts, worst.values))


def no_rows(skipped: int) -> BadData:
    return BadData(f"no rows to judge: {f'all {skipped:,} were bad' if skipped else 'the data is empty'}")


def row_numbers(positions: Array | int, kept: Array) -> Array:
    numbers: Array = positions[kept] if isinstance(positions, np.ndarray) else kept + positions
    return numbers


def _page_keys(task: Task, interpretation: str) -> list[TallyKey]:
    if interpretation in ("", VALUES):
        return [TallyKey(VALUES, "points")] * (interpretation == VALUES)
    wanted = {
        "indicators" if task.multilabel else "pairs": True,
        "curves": 0 < len(task.curve_codes) <= MOST_CURVES,
        "calibration": task.score_output is not None and not task.multilabel,
    }
    measures = [measure for measure, drawn in wanted.items() if drawn]
    return [TallyKey(task.shared(measure, interpretation), measure) for measure in measures]


def _scope(task: Task, tallies: dict[TallyKey, Any]) -> Scope:
    if task.classes is not None:
        return Scope(tuple(task.classes.names), task.positive)
    if (pairs := tallies.get(TallyKey(CLASSES, "pairs"))) is None:
        return Scope((), task.positive)
    seen: list[Label] = sort_labels({name for pair in pairs.counts for name in pair})
    if task.positive is not None and task.positive not in seen and len(seen) > 1:
        raise InvalidInput(Option("positive"), f": expected one of {value_list(seen)}, got {task.positive!r}")
    return Scope(tuple(seen), seen[1] if task.positive is None and len(seen) == 2 else task.positive)


def _merged(cells: Iterable[Tallies]) -> Tallies:
    whole = Tallies()
    for tallies in cells:
        whole.merge(tallies)
    return whole
