"""The running state of a comparison of two models on the same rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.accumulators.differences import Differences
from rowcall.metrics.accumulators.sums import ExactSum, row_sums, square_terms
from rowcall.metrics.accumulators.tallies import WorstRows
from rowcall.metrics.evaluation import Evaluation, no_rows, row_numbers
from rowcall.metrics.options import Options
from rowcall.metrics.report.comparison_report import ComparisonReport, PairedTest
from rowcall.metrics.report.significance import mcnemar, paired_t
from rowcall.metrics.task.labels import Classes, Label
from rowcall.metrics.task.predictions import Classified
from rowcall.metrics.task.reader import CheckedBatch, OutputReader, good_batches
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
    ) -> None:
        options = options or Options()
        if options.metrics and not labelled:
            raise InvalidInput(Option("metrics"), " needs labels: name their column with ", Option("label"))
        if not 0 <= tolerance < np.inf:
            raise InvalidInput(Option("tolerance"), f": expected a number from 0 up, got {tolerance}")
        options_b = replace(options, output=output_b or options.output)
        # An export often loses its class names. A model without them gets the other model's.
        sides = [(outputs_a, classes_a, options, classes_b), (outputs_b, classes_b, options_b, classes_a)]
        settings = [(specs, other if own is None else own, chosen) for specs, own, chosen, other in sides]
        self.skipped = 0  # A job adds the rows that it drops itself.
        self._tolerance = tolerance
        self._shares_classes = (classes_a is None) != (classes_b is None)
        self._evaluations = [Evaluation(*side) for side in settings] if labelled else []
        self._readers = [e.reader for e in self._evaluations] or [
            OutputReader(*side, None) for side in settings
        ]
        for reader in self._readers:
            reader.task_from_signature(label_width=int(labelled))
        self._largest: float | None = None
        # These two are kept for each pair of interpretations that no row has ruled out.
        self._counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._furthest: defaultdict[tuple[str, str], WorstRows] = defaultdict(WorstRows)
        self._gains, self._squared_gains = ExactSum(), ExactSum()

    def update(
        self,
        outputs_a: Tensors,
        outputs_b: Tensors,
        labels: Array | None = None,
        *,
        source: str = "",
        positions: Array | int | None = None,
        skip_bad: bool = False,
    ) -> Array:
        """As `Evaluation.update`. Returns which rows agree. One that is bad for either model is left out."""
        if (labels is not None) != bool(self._evaluations):
            raise InvalidInput("expected labels with every batch of a labelled comparison, and with no other")
        batches, kept = good_batches(self._readers, [outputs_a, outputs_b], labels, skip_bad)
        agree = np.zeros(len(next(iter(outputs_a.values()))), bool)
        if batches:
            places = row_numbers(
                self._readers[0].rows + self.skipped if positions is None else positions, kept
            )
            agree[kept] = self._count(batches[0], batches[1], source, places)
        self.skipped += len(agree) - len(kept)
        return agree

    @property
    def rows(self) -> int:
        return self._readers[0].rows

    def _count(self, a: CheckedBatch, b: CheckedBatch, source: str, places: Array) -> Array:
        differences = Differences(a, b, self._tolerance)
        for side, batch in enumerate((a, b)):
            if self._evaluations:
                self._evaluations[side].count(batch, None, None, source, places)
            else:
                self._readers[side].observe(batch)
        if differences.largest is not None:
            self._largest = max(self._largest or 0.0, float(differences.largest.max()))

        agreements = []
        for pair in self._pairs():
            counts = self._counts[pair]
            if pair == _AS_VALUES:
                agree, describe = differences.close, differences.describe
            else:
                answers = _PickedClasses(a.view(pair[0]), b.view(pair[1]))
                agree, describe = answers.agree, answers.describe
                if self._evaluations:
                    counts["only_a"] += int((answers.a.correct & ~answers.b.correct).sum())
                    counts["only_b"] += int((answers.b.correct & ~answers.a.correct).sum())
            agreements.append(agree)
            counts["agree"] += int(agree.sum())
            sizes = (~agree).astype(np.float64) if differences.largest is None else differences.largest
            self._furthest[pair].add(sizes, source, places, describe)
        if self._evaluations and a.task.regresses and b.task.regresses:
            gains = row_sums(a.view(VALUES).measure("squared", 0) - b.view(VALUES).measure("squared", 0))
            self._gains.add(gains)
            self._squared_gains.add(square_terms(gains))
        return agreements[0]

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
        self._largest = max((x for x in (self._largest, other._largest) if x is not None), default=None)
        for pair, counts in other._counts.items():
            self._counts[pair].update(counts)
            self._furthest[pair].merge(other._furthest[pair])
        self._gains.merge(other._gains)
        self._squared_gains.merge(other._squared_gains)
        return self

    def report(self, rows_per_second: tuple[float, float] | None = None) -> ComparisonReport:
        """`rows_per_second` is the speed of each model, as the job timed it."""
        if not (rows := self._readers[0].rows):
            raise no_rows(self.skipped)
        pair = self._pairs()[0]
        reports = [evaluation.report() for evaluation in self._evaluations]
        notes = [list(report.notes) for report in reports] or [reader.notes() for reader in self._readers]
        return ComparisonReport(
            rows=rows,
            skipped=self.skipped,
            disagreements=rows - self._counts[pair]["agree"],
            agreement_on="values" if pair == _AS_VALUES else "class",
            max_difference=self._largest,
            furthest=self._furthest[pair].listed(),
            rows_per_second=rows_per_second,
            a=reports[0] if reports else None,
            b=reports[1] if reports else None,
            test=self._test(pair, rows) if self._evaluations else None,
            notes=(
                *self._notes(pair),
                *(note if note in notes[1] else f"Model A: {note}" for note in notes[0]),
                *(f"Model B: {note}" for note in notes[1] if note not in notes[0]),
            ),
        )

    def _test(self, pair: tuple[str, str], rows: int) -> PairedTest | None:
        if pair != _AS_VALUES:
            only_a, only_b = self._counts[pair]["only_a"], self._counts[pair]["only_b"]
            return PairedTest("McNemar", "accuracy", (only_b - only_a) / rows, mcnemar(only_a, only_b))
        tasks = [reader.task for reader in self._readers if reader.task and reader.task.regresses]
        if len(tasks) < 2:
            return None
        (total,), (squares,) = self._gains.totals(), self._squared_gains.totals()
        return PairedTest(
            "paired t", "mse", float(-total / rows / tasks[0].width), paired_t(rows, total, squares)
        )

    def _notes(self, pair: tuple[str, str]) -> list[str]:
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
                self._largest is not None
                and self._readers[0].interpretations[0] != self._readers[1].interpretations[0]
            ):
                notes.append(
                    "One model gives logits and the other probabilities, so differences mean little."
                )
            if self._shares_classes:
                notes.append("One model lists no classes, and is taken to have the other's, in their order.")
        return [*notes, f"Bad rows left out: {self.skipped:,}."] if self.skipped else notes


class _PickedClasses:
    """The classes that two models pick, matched by name."""

    def __init__(self, a: Classified, b: Classified) -> None:
        self.a, self.b = a, b
        codes = b.answer
        if a.names != b.names:
            ours = Classes(a.names)
            codes = np.array([ours.code(name) for name in b.names])[codes]
        self.agree: Array = a.answer == codes

    def describe(self, row: int) -> tuple[Label, Label]:
        return self.a.names[self.a.answer[row]], self.b.names[self.b.answer[row]]
