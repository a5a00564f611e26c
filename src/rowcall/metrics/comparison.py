"""The running state of a comparison of two models on the same rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.accumulators.differences import Differences
from rowcall.metrics.accumulators.groups import check_groups, in_reading_order, split_rows
from rowcall.metrics.accumulators.tallies import Tallies, ValuesByNumber, WorstRows
from rowcall.metrics.evaluation import Evaluation, no_rows, row_numbers
from rowcall.metrics.options import Options
from rowcall.metrics.paired import PairedTesting
from rowcall.metrics.report.comparison_report import ComparisonReport, metric_in
from rowcall.metrics.report.report import Report
from rowcall.metrics.requirements import requirements
from rowcall.metrics.task.labels import Classes, Label, value_list
from rowcall.metrics.task.predictions import row_text
from rowcall.metrics.task.reader import CheckedBatch, OutputReader, good_batches
from rowcall.metrics.task.row_roles import RowRoles
from rowcall.metrics.task.task import VALUES
from rowcall.tensors import Array, Tensors, TensorSpec
from rowcall.text import quoted

_AS_VALUES = (VALUES, VALUES)
_LEVEL = 0.05
_CHANGED_ROWS = 100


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
        self.readers = [e.reader for e in self._evaluations] or [
            OutputReader(*side, None) for side in settings
        ]
        for reader in self.readers:
            reader.task_from_signature(label_width=int(labelled))
        self._testing = PairedTesting(self.readers, also) if labelled else None
        self._groups: defaultdict[Any, _Agreement] = defaultdict(_Agreement)
        self._grouped = False
        # Kept for each pair of interpretations that no row has ruled out.
        self._furthest: defaultdict[tuple[str, str], WorstRows] = defaultdict(WorstRows)
        self._changed: defaultdict[tuple[str, str], WorstRows] = defaultdict(
            partial(WorstRows, _CHANGED_ROWS)
        )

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
        batches, kept, roles = good_batches(self.readers, [outputs_a, outputs_b], labels, skip_bad, roles)
        agree = np.zeros(len(next(iter(outputs_a.values()))), bool)
        if batches:
            places = row_numbers(
                self.readers[0].rows + self.skipped if positions is None else positions, kept
            )
            agree[kept] = self._count(batches[0], batches[1], roles, source, places, values)
            if on_classes and (pair := self._pairs()[0]) != _AS_VALUES:
                on_classes(PickedClasses(batches[0].view(pair[0]), batches[1].view(pair[1])))
        self.skipped += len(agree) - len(kept)
        return agree

    @property
    def task(self) -> str:
        """The option `task`, as the metrics imply it."""
        return self.readers[0].options.task

    @property
    def rows(self) -> int:
        return self.readers[0].rows

    def compares(self, output: str) -> bool:
        """Whether A's output counts, once there are rows. A classifier's embedding, say, does not."""
        task = self.readers[0].task
        if task and (task.classifies or task.regresses):
            return output in (task.value_output, task.label_output, task.score_output)
        return self.readers[0].options.output in (None, output)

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
                self.readers[side].observe(batch)
        flags: dict[tuple[tuple[str, str], str], Array] = {}
        for pair in self._pairs():
            answers = None if pair == _AS_VALUES else PickedClasses(a.view(pair[0]), b.view(pair[1]))
            agree = flags[pair, "agree"] = answers.agree if answers else differences.close
            describe = answers.in_full if answers else partial(_values_in_full, differences, a.labels)
            sizes = (~agree).astype(np.float64) if differences.largest is None else differences.largest
            self._furthest[pair].add(sizes, source, places, describe, values)
            if answers and self._evaluations:
                flags[pair, "broke"] = answers.a.correct & ~answers.b.correct
                flags[pair, "fixed"] = answers.b.correct & ~answers.a.correct
            if answers:  # a class may change though no score does
                self._changed[pair].add(
                    np.where(agree, 0, sizes.clip(5e-324)), source, places, describe, values
                )
        feeds = self._testing.feeds(a, b, roles.queries) if self._testing else {}
        self._grouped |= roles.groups is not None
        for group, rows, size in split_rows(roles.groups, a.rows):
            own = self._groups[group]
            own.rows += size
            own.counts.update({key: int(flag[rows].sum()) for key, flag in flags.items()})
            if differences.largest is not None:
                own.largest = max(own.largest or 0.0, float(differences.largest[rows].max()))
            if feeds:
                own.paired.add(feeds, rows, size, roles.weights)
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
            for r in self.readers
        ]
        pairs = list(dict.fromkeys(product(sides[0], sides[1])))
        is_open = not pairs or any(VALUES in reader.interpretations for reader in self.readers)
        return [*pairs, _AS_VALUES] if is_open else pairs

    def merge(self, other: "Comparison") -> "Comparison":
        """Add the rows of `other`, which is not changed. Returns this object, for use in a reduce."""
        if (self._tolerance, len(self._evaluations)) != (other._tolerance, len(other._evaluations)):
            raise InvalidInput("expected to merge comparisons of the same options")
        for side in range(2):
            if self._evaluations:
                self._evaluations[side].merge(other._evaluations[side])
            else:
                self.readers[side].merge(other.readers[side])
        self.skipped += other.skipped
        self._grouped |= other._grouped
        for group, agreement in other._groups.items():
            self._groups[group].merge(agreement)
        check_groups(self._groups)
        for ours, theirs in ((self._furthest, other._furthest), (self._changed, other._changed)):
            for pair, rows in theirs.items():
                ours[pair].merge(rows)
        return self

    def report(self, rows_per_second: tuple[float, float] | None = None) -> ComparisonReport:
        """`rows_per_second` is the speed of each model, as the job timed it."""
        if not self.readers[0].rows:
            raise no_rows(self.skipped)
        pair = self._pairs()[0]
        reports = [evaluation.report() for evaluation in self._evaluations]
        notes = [list(report.notes) for report in reports] or [reader.notes() for reader in self.readers]
        whole = _Agreement()
        for agreement in self._groups.values():
            whole.merge(agreement)
        report = self._part(pair, whole, reports, _LEVEL)
        # Among many groups, some would have a winner by chance, so they share the level (Bonferroni).
        level = _LEVEL / len(self._groups)
        groups = {
            group: self._part(pair, self._groups[group], [each.groups[group] for each in reports], level)
            for group in in_reading_order(self._groups if self._grouped else ())
        }
        of_tests = [f"There is no verdict, as {report.no_verdict}."] * bool(report.no_verdict)
        if len(groups) > 1 and report.test:
            of_tests.append(f"A group has a winner if p < {level:.2g}, which is 5% shared among the groups.")
        report = replace(
            report,
            skipped=self.skipped,
            furthest=self._furthest[pair].listed(),
            changed=self._changed[pair].listed(),
            rows_per_second=rows_per_second,
            notes=(
                *of_tests,
                *self._notes(pair, whole),
                *(note if note in notes[1] else f"Model A: {note}" for note in notes[0]),
                *(f"Model B: {note}" for note in notes[1] if note not in notes[0]),
            ),
            groups=groups,
            by=self._by,
            _row_values=self._furthest[pair].values | self._changed[pair].values,
        )
        read = ComparisonReport._required_value
        return replace(report, requirements=[r.judge(report, groups, read) for r in self._requirements])

    def _part(
        self, pair: tuple[str, str], own: "_Agreement", reports: list[Report], level: float
    ) -> ComparisonReport:
        test = self._testing.test(own.paired, reports[0], reports[1], level) if self._testing else ""
        by_class = bool(reports) and pair != _AS_VALUES
        return ComparisonReport(
            rows=own.rows,
            disagreements=own.rows - own.counts[pair, "agree"],
            agreement_on="values" if pair == _AS_VALUES else "class",
            max_difference=own.largest,
            fixed=own.counts[pair, "fixed"] if by_class else None,
            broke=own.counts[pair, "broke"] if by_class else None,
            a=reports[0] if reports else None,
            b=reports[1] if reports else None,
            test=None if isinstance(test, str) else test,
            no_verdict=test if isinstance(test, str) else "",
        )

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
                and self.readers[0].interpretations[0] != self.readers[1].interpretations[0]
            ):
                notes.append(
                    "One model gives logits and the other probabilities, so differences mean little."
                )
            if whole.largest is not None and self.readers[0].task:
                positive = self.readers[0].task.positive
                of = "the class that it picks" if positive is None else f"the class {quoted(positive)}"
                notes.append(f"In a listed row, a model's score is its probability of {of}.")
            if self._shares_classes:
                notes.append("One model lists no classes, and is taken to have the other's, in their order.")
        if self.readers[0].options.weight is not None:
            notes.append(
                "The agreement, and the rows fixed and broken, count each row once, whatever its weight."
            )
        return [*notes, f"Bad rows left out: {self.skipped:,}."] if self.skipped else notes


class _Agreement:
    """What is counted about the two models together, for one group."""

    def __init__(self) -> None:
        self.rows = 0
        self.largest: float | None = None
        #: By pair of interpretations, and by what is counted.
        self.counts: Counter[tuple[tuple[str, str], str]] = Counter()
        self.paired = Tallies()

    def merge(self, other: "_Agreement") -> None:
        self.rows += other.rows
        self.largest = max((x for x in (self.largest, other.largest) if x is not None), default=None)
        self.counts.update(other.counts)
        self.paired.merge(other.paired)


def _values_in_full(differences: Differences, labels: Array | None, row: int) -> tuple[object, ...]:
    return *differences.describe(row), None if labels is None else row_text(labels[row : row + 1])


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

    def in_full(self, row: int) -> tuple[object, ...]:
        """The fields of an `Extreme`, from `first` on."""
        a, b, label, outcome = self.a, self.b, None, None
        if len(a.truth):
            label = a.named(a.truth[row])
            outcome = None if a.correct[row] == b.correct[row] else "fixed" if b.correct[row] else "broke"
        return *self.describe(row), label, a.score(row), b.score(row), outcome
