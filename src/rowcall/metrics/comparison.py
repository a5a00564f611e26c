"""The running state of a comparison of two models on the same rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.accumulators.differences import Differences
from rowcall.metrics.accumulators.groups import check_groups, in_reading_order, split_rows
from rowcall.metrics.accumulators.sums import ExactSum, row_sums, square_terms
from rowcall.metrics.accumulators.tallies import ValuesByNumber, WorstRows
from rowcall.metrics.evaluation import Evaluation, no_rows, row_numbers
from rowcall.metrics.options import Options
from rowcall.metrics.report.comparison_report import ComparisonReport, PairedTest, metric_in
from rowcall.metrics.report.figures import row_list
from rowcall.metrics.report.report import Report
from rowcall.metrics.report.significance import mcnemar, paired_t
from rowcall.metrics.requirements import requirements
from rowcall.metrics.task.labels import Classes, Label, value_list
from rowcall.metrics.task.reader import CheckedBatch, OutputReader, good_batches
from rowcall.metrics.task.row_roles import RowRoles
from rowcall.metrics.task.task import VALUES
from rowcall.tensors import Array, Tensors, TensorSpec

_AS_VALUES = (VALUES, VALUES)


class Comparison:
    """As `Evaluation`, for two models. `output_b` names B's output where it is not `options.output`.

    Values agree if they differ by at most `tolerance`, times A's value where that is above 1 in size.
    """

    def __init__(
        self,
        outputs_a: Sequence[TensorSpec],
        outputs_b: Sequence[TensorSpec],
        classes_a: Sequence[object] | None = None,
        classes_b: Sequence[object] | None = None,
        options: Options | None = None,
        *,
        labelled: bool = False,
        output_b: str | None = None,
        tolerance: float = 1e-4,
        by: Sequence[str] = (),
    ) -> None:
        options = options or Options()
        self._by, self._requirements = tuple(by), requirements(options.require)
        also = [named[1] for each in self._requirements if (named := metric_in(each.name))]
        for name, given in (
            ("metrics", options.metrics),
            ("weight", options.weight),
            ("query", options.query),
        ):
            if given and not labelled:
                raise InvalidInput(Option(name), " needs labels: name their column with ", Option("label"))
        if also and not labelled:
            problem = f": expected agreement or max_difference, got {also[0]!r}; a metric needs "
            raise InvalidInput(Option("require"), problem, Option("label"))
        options = replace(options, require=None)
        if not 0 <= tolerance < np.inf:
            raise InvalidInput(Option("tolerance"), f": expected a number from 0 up, got {tolerance}")
        options_b = replace(options, output=output_b or options.output)
        # An export often loses its class names. A model without them gets the other model's.
        sides = [(outputs_a, classes_a, options, classes_b), (outputs_b, classes_b, options_b, classes_a)]
        settings = [(specs, other if own is None else own, chosen) for specs, own, chosen, other in sides]
        self.skipped = 0  # A job adds the rows that it drops itself.
        self._tolerance = tolerance
        self._shares_classes = (classes_a is None) != (classes_b is None)
        self._evaluations = [Evaluation(*side, by=by, also=also) for side in settings] if labelled else []
        self._readers = [e.reader for e in self._evaluations] or [
            OutputReader(*side, None) for side in settings
        ]
        for reader in self._readers:
            reader.task_from_signature(label_width=int(labelled))
        self._groups: defaultdict[Any, _Agreement] = defaultdict(_Agreement)
        self._grouped = False
        # Kept for each pair of interpretations that no row has ruled out.
        self._furthest: defaultdict[tuple[str, str], WorstRows] = defaultdict(WorstRows)

    def update(
        self,
        outputs_a: Tensors,
        outputs_b: Tensors,
        labels: Array | None = None,
        *,
        groups: Array | None = None,
        weights: Array | None = None,
        queries: Array | None = None,
        source: str = "",
        positions: Array | int | None = None,
        values: ValuesByNumber | None = None,
        skip_bad: bool = False,
        on_classes: Callable[["PickedClasses"], None] | None = None,
    ) -> Array:
        """As `Evaluation.update`. Returns which rows agree. One that is bad for either model is left out.

        `on_classes` is called if the rows are compared by class.
        """
        if (labels is not None) != bool(self._evaluations):
            raise InvalidInput("expected labels with every batch of a labelled comparison, and with no other")
        roles = RowRoles(groups, weights, queries)
        batches, kept, roles = good_batches(self._readers, [outputs_a, outputs_b], labels, skip_bad, roles)
        agree = np.zeros(len(next(iter(outputs_a.values()))), bool)
        if batches:
            places = row_numbers(
                self._readers[0].rows + self.skipped if positions is None else positions, kept
            )
            agree[kept] = self._count(batches[0], batches[1], roles, source, places, values)
            if on_classes and (pair := self._pairs()[0]) != _AS_VALUES:
                on_classes(PickedClasses(batches[0].view(pair[0]), batches[1].view(pair[1])))
        self.skipped += len(agree) - len(kept)
        return agree

    @property
    def task(self) -> str:
        """The option `task`, as the metrics imply it."""
        return self._readers[0].options.task

    @property
    def rows(self) -> int:
        return self._readers[0].rows

    def compares(self, output: str) -> bool:
        """Whether A's output counts, once there are rows. A classifier's embedding, say, does not."""
        task = self._readers[0].task
        if task and (task.classifies or task.regresses):
            return output in (task.value_output, task.label_output, task.score_output)
        return self._readers[0].options.output in (None, output)

    def _count(
        self,
        a: CheckedBatch,
        b: CheckedBatch,
        roles: RowRoles,
        source: str,
        places: Array,
        values: ValuesByNumber | None,
    ) -> Array:
        differences = Differences(a, b, self._tolerance)
        for side, batch in enumerate((a, b)):
            if self._evaluations:
                self._evaluations[side].count(
                    batch, roles.groups, None, source, places, roles.weights, roles.queries
                )
            else:
                self._readers[side].observe(batch)
        flags: dict[tuple[tuple[str, str], str], Array] = {}
        for pair in self._pairs():
            if pair == _AS_VALUES:
                agree, describe = differences.close, differences.describe
            else:
                answers = PickedClasses(a.view(pair[0]), b.view(pair[1]))
                agree, describe = answers.agree, answers.describe
                if self._evaluations:
                    flags[pair, "only_a"] = answers.a.correct & ~answers.b.correct
                    flags[pair, "only_b"] = answers.b.correct & ~answers.a.correct
            flags[pair, "agree"] = agree
            sizes = (~agree).astype(np.float64) if differences.largest is None else differences.largest
            self._furthest[pair].add(sizes, source, places, describe, values)
        gains: dict[tuple[str, str], Array] = {}  # how much better B does in each row
        if self._evaluations and a.task.regresses and b.task.regresses:
            squares = a.view(VALUES).measure("squared", 0) - b.view(VALUES).measure("squared", 0)
            gains[_AS_VALUES] = row_sums(squares)
        if (weights := roles.weights) is not None:
            for pair in set(self._pairs()) - {_AS_VALUES}:
                gains[pair] = flags[pair, "only_b"].astype(np.float64) - flags[pair, "only_a"]
            gains = {pair: gain * weights for pair, gain in gains.items()}

        self._grouped |= roles.groups is not None
        for group, rows, size in split_rows(roles.groups, a.rows):
            own = self._groups[group]
            own.rows += size
            own.counts.update({key: int(flag[rows].sum()) for key, flag in flags.items()})
            if differences.largest is not None:
                own.largest = max(own.largest or 0.0, float(differences.largest[rows].max()))
            if weights is not None:
                own.weight.add(weights[rows])
                own.weighed_rows += int(np.count_nonzero(weights[rows]))
            for pair, gain in gains.items():
                own.gains[pair].add(gain[rows])
                own.squared_gains[pair].add(square_terms(gain[rows]))
        check_groups(self._groups)
        return flags[self._pairs()[0], "agree"]

    def _pairs(self) -> list[tuple[str, str]]:
        """The pairs of interpretations that are still possible, the preferred one first."""
        sides = [
            [
                r.task.shared("answer", interpretation)
                for interpretation in r.interpretations
                if r.task and interpretation != VALUES
            ]
            for r in self._readers
        ]
        pairs = list(dict.fromkeys(product(sides[0], sides[1])))
        is_open = not pairs or any(VALUES in reader.interpretations for reader in self._readers)
        return [*pairs, _AS_VALUES] if is_open else pairs

    def merge(self, other: "Comparison") -> "Comparison":
        """Add the rows of `other`, which is not changed. Returns this object, for use in a reduce."""
        if (self._tolerance, len(self._evaluations)) != (other._tolerance, len(other._evaluations)):
            raise InvalidInput("expected to merge comparisons of the same options")
        for side in range(2):
            if self._evaluations:
                self._evaluations[side].merge(other._evaluations[side])
            else:
                self._readers[side].merge(other._readers[side])
        self.skipped += other.skipped
        self._grouped |= other._grouped
        for group, agreement in other._groups.items():
            self._groups[group].merge(agreement)
        check_groups(self._groups)
        for pair, furthest in other._furthest.items():
            self._furthest[pair].merge(furthest)
        return self

    def report(self, rows_per_second: tuple[float, float] | None = None) -> ComparisonReport:
        """`rows_per_second` is the speed of each model, as the job timed it."""
        if not self._readers[0].rows:
            raise no_rows(self.skipped)
        pair = self._pairs()[0]
        reports = [evaluation.report() for evaluation in self._evaluations]
        notes = [list(report.notes) for report in reports] or [reader.notes() for reader in self._readers]
        whole = _Agreement()
        for agreement in self._groups.values():
            whole.merge(agreement)
        names = ["A", "B", "Difference"][: 2 if whole.largest is None else 3]
        report = replace(
            self._part(pair, whole, reports),
            skipped=self.skipped,
            furthest=self._furthest[pair].listed(),
            rows_per_second=rows_per_second,
            notes=(
                *self._notes(pair, whole),
                *(note if note in notes[1] else f"Model A: {note}" for note in notes[0]),
                *(f"Model B: {note}" for note in notes[1] if note not in notes[0]),
            ),
            groups={
                group: self._part(pair, self._groups[group], [each.groups[group] for each in reports])
                for group in in_reading_order(self._groups if self._grouped else ())
            },
            by=self._by,
            _listed=row_list(
                "Rows that differ most",
                listed := self._furthest[pair].listed(),
                [dict(zip(names, (str(r.first), str(r.second), r.size), strict=False)) for r in listed],
                self._furthest[pair].values,
            ),
        )
        read = ComparisonReport._required_value
        return replace(
            report, requirements=[r.judge(report, report.groups, read) for r in self._requirements]
        )

    def _part(self, pair: tuple[str, str], own: "_Agreement", reports: list[Report]) -> ComparisonReport:
        return ComparisonReport(
            rows=own.rows,
            skipped=0,
            disagreements=own.rows - own.counts[pair, "agree"],
            agreement_on="values" if pair == _AS_VALUES else "class",
            max_difference=own.largest,
            furthest=(),
            rows_per_second=None,
            a=reports[0] if reports else None,
            b=reports[1] if reports else None,
            test=self._test(pair, own) if reports else None,
            notes=(),
        )

    def _test(self, pair: tuple[str, str], own: "_Agreement") -> PairedTest | None:
        is_weighted = self._readers[0].options.weight is not None
        rows, weight = (own.weighed_rows, own.weight.totals()[0]) if is_weighted else (own.rows, own.rows)
        if pair != _AS_VALUES and not is_weighted:
            only_a, only_b = own.counts[pair, "only_a"], own.counts[pair, "only_b"]
            return PairedTest("McNemar", "accuracy", (only_b - only_a) / rows, mcnemar(only_a, only_b))
        tasks = [reader.task for reader in self._readers if reader.task and reader.task.regresses]
        if not rows or (pair == _AS_VALUES and len(tasks) < 2):
            return None
        (total,), (squares,) = own.gains[pair].totals(), own.squared_gains[pair].totals()
        p_value = paired_t(rows, total, squares)
        if pair != _AS_VALUES:
            return PairedTest("paired t", "accuracy", float(total / weight), p_value)
        return PairedTest("paired t", "mse", float(-total / weight / tasks[0].width), p_value)

    def _notes(self, pair: tuple[str, str], whole: "_Agreement") -> list[str]:
        if pair == _AS_VALUES:
            notes = [
                f"Rows agree if no value differs by more than {self._tolerance:g}, relative above 1 "
                "(the tolerance option; set task to classification to compare classes instead)."
            ]
        else:
            notes = [
                "Rows agree if both models pick the same class (set task to regression to compare values)."
            ]
            if (
                whole.largest is not None
                and self._readers[0].interpretations[0] != self._readers[1].interpretations[0]
            ):
                notes.append(
                    "One model gives logits and the other probabilities, so differences mean little."
                )
            if self._shares_classes:
                notes.append("One model lists no classes, and is taken to have the other's, in their order.")
        if self._readers[0].options.weight is not None:
            notes.append("The agreement counts each row once, whatever its weight.")
        return [*notes, f"Bad rows left out: {self.skipped:,}."] if self.skipped else notes


class _Agreement:
    """What is counted about the two models together, for one group."""

    def __init__(self) -> None:
        self.rows = 0
        self.largest: float | None = None
        #: By pair of interpretations, and by what is counted.
        self.counts: Counter[tuple[tuple[str, str], str]] = Counter()
        self.weight, self.weighed_rows = ExactSum(), 0  # of the rows whose weight is above 0
        #: By pair of interpretations. Each row's gain is multiplied by its weight.
        self.gains: defaultdict[tuple[str, str], ExactSum] = defaultdict(ExactSum)
        self.squared_gains: defaultdict[tuple[str, str], ExactSum] = defaultdict(ExactSum)

    def merge(self, other: "_Agreement") -> None:
        self.rows += other.rows
        self.largest = max((x for x in (self.largest, other.largest) if x is not None), default=None)
        self.counts.update(other.counts)
        self.weight.merge(other.weight)
        self.weighed_rows += other.weighed_rows
        for pair, gains in other.gains.items():
            self.gains[pair].merge(gains)
            self.squared_gains[pair].merge(other.squared_gains[pair])


class PickedClasses:
    """The classes that two models pick, matched by name."""

    def __init__(self, a: Any, b: Any) -> None:
        self.a, self.b = a, b
        ours = Classes(a.names) if a.names != b.names else None
        codes = np.array([ours.code(name) for name in b.names]) if ours else None
        if a.answer.ndim == b.answer.ndim == 1:
            self.agree: Array = a.answer == (b.answer if codes is None else codes[b.answer])
        elif codes is None:
            self.agree = (a.answer == b.answer).all(axis=1)
        else:
            got = f"{value_list(a.names)} and {value_list(b.names)}"
            raise InvalidInput(f"expected two models of the same labels in one order, got {got}")

    def describe(self, row: int) -> tuple[Label, Label]:
        return self.a.named(self.a.answer[row]), self.b.named(self.b.answer[row])
