"""Checks a model's outputs, and decides how to interpret them: as probabilities, logits, classes or values.

Only all the rows together show whether scores are probabilities, or numeric labels are classes. So the
metrics are accumulated for every interpretation that is still possible, and one is chosen at the end.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rowcall.errors import BadData, InvalidInput, ModelError, Option
from rowcall.metrics.accumulators.curves import score_keys
from rowcall.metrics.accumulators.sums import for_row_work, row_sums
from rowcall.metrics.options import Options
from rowcall.metrics.task.labels import (
    NO_CLASS,
    as_matrix,
    as_numbers,
    classes_in,
    joined,
    to_python,
    value_list,
)
from rowcall.metrics.task.multilabel import MultiLabelled
from rowcall.metrics.task.predictions import Classified, Regressed, row_text
from rowcall.metrics.task.row_roles import RowRoles
from rowcall.metrics.task.sanity_checks import SanityChecks
from rowcall.metrics.task.task import (
    CLASSES,
    LOGITS,
    PROBABILITIES,
    RANKS,
    VALUES,
    Task,
    candidates,
    may_be_multilabel,
    width_of,
)
from rowcall.tensors import Array, Tensors, TensorSpec

# Tree ensembles overshoot 0 and 1 by a rounding; half precision and quantised softmaxes miss a sum of 1.
_RANGE_SLACK, _SUM_SLACK = 1e-5, 0.02
_LARGEST_VALUE = 1e70  # Squares of squared errors must stay finite.
_LARGEST_GRADE = 1e9


class BadRow(BadData):
    """A row that cannot be judged: `position` counts from 0 in its batch. Its label or an output is bad."""

    def __init__(self, reason: str | InvalidInput, position: int, in_label: bool) -> None:
        super().__init__(reason)
        self.args = self.reason, self.position, self.in_label = str(reason), position, in_label

    def __str__(self) -> str:
        return self.reason


class CheckedBatch:
    """Checked outputs and labels. Making one changes no state. Its views are valid if no row is `bad`."""

    def __init__(self, task: Task, outputs: Tensors, labels: Array | None, has_other_labels: bool) -> None:
        self.task, self.outputs, self.labels = task, outputs, labels
        self.rows = len(next(iter(outputs.values())))
        self.bad = np.zeros(self.rows, bool)
        self.first_bad: BadRow | None = None
        self.improbable_rows = 0
        self.is_beyond_one = False  # Some score lies outside [0, 1].
        self.has_other_labels = has_other_labels  # A label was not a class, so this is a regressor.
        self._views: dict[str, Any] = {}
        if task.regresses and labels is not None:
            self._read_values(as_matrix(labels))
        if task.classifies and not has_other_labels:
            read = self._read_labels if task.multilabel else self._read_classes
            read(None if labels is None else as_matrix(labels))
        if task.ranks and labels is not None:
            self._read_grades(as_matrix(labels))

    def view(self, interpretation: str) -> Any:
        if interpretation not in self._views:
            kind = MultiLabelled if self.task.multilabel else Classified
            self._views[interpretation] = kind(self.task, interpretation, *self._classified)
        return self._views[interpretation]

    def ranked(self, interpretation: str) -> tuple[Array, Array]:
        """Integers in the order of the rows' scores, and the rows' grades."""
        scores = self._matrix(self.task.value_output).astype(np.float64)
        by_margin = self.task.width == 2 and interpretation == LOGITS
        return score_keys(scores[:, 1] - scores[:, 0] if by_margin else scores[:, -1]), self._grades

    def _flag(self, bad: Array, in_label: bool, reason: Callable[[int], str | InvalidInput]) -> None:
        if bad.any():
            self.bad |= bad
            row = int(bad.argmax())
            if self.first_bad is None or row < self.first_bad.position:
                self.first_bad = BadRow(reason(row), row, in_label)

    def _flag_output(self, bad: Array, name: str, expected: str, *hint: object) -> None:
        output, start = self.outputs[name], f"output {name!r}: expected {expected}, got "
        self._flag(bad, False, lambda n: InvalidInput(start, row_text(output[n : n + 1]) or "''", *hint))

    def _matrix(self, name: str) -> Array:
        matrix = as_matrix(self.outputs[name])
        if matrix.shape[1] != self.task.width:
            raise ModelError(
                f"output {name!r}: expected {self.task.width} values a row, got {matrix.shape[1]}"
            )
        return matrix

    def _read_values(self, labels: Array) -> None:
        name = self.task.value_output
        values, targets = as_numbers(self._matrix(name)), as_numbers(labels)
        if targets.shape != values.shape:
            own = ". To judge quantiles, give a function of your own with ", Option("metrics")
            raise InvalidInput(
                f"the output {name!r} has {values.shape[1]} values a row, but the label has "
                f"{targets.shape[1]}; see ",
                Option("label"),
                " and ",
                Option("output"),
                *(own if targets.shape[1] == 1 else ()),
            )

        def explain(row: int) -> InvalidInput:
            got = [to_python(label) for label in labels[row]]
            are_names = self.task.undecided and isinstance(got[0], str) and got[0].strip()
            hint = "; if the output scores two classes, pass ", Option("classes", "NEGATIVE,POSITIVE")
            problem = f"expected a finite number as the label, got {value_list(got):.200}"
            return InvalidInput(problem, *(hint if are_names else ()))

        self._flag(_out_of_range(targets), True, explain)
        self._flag_output(_out_of_range(values), name, "finite numbers")
        self._views[VALUES] = Regressed(targets, values)

    def _read_grades(self, labels: Array) -> None:
        if labels.shape[1] != 1:
            raise InvalidInput(Option("query"), f": expected one grade in a label, got {labels.shape[1]}")
        self._grades = as_numbers(labels)[:, 0]
        expected = f"expected a grade of relevance from 0 to {_LARGEST_GRADE:g}, got "
        bad = ~((self._grades >= 0) & (self._grades <= _LARGEST_GRADE))
        self._flag(bad, True, lambda row: expected + row_text(labels[row]))
        self._read_scores(self.task.value_output)

    def _read_labels(self, labels: Array | None) -> None:
        task, truth, answers = self.task, np.empty(0), None
        assert task.classes is not None
        if labels is not None:
            if labels.shape[1] != task.width:
                problem = f": expected a 0 or 1 for each of {task.width} labels, got {labels.shape[1]} a row"
                raise InvalidInput(Option("label"), problem)
            truth, bad = _indicators(labels)
            self._flag(
                bad, True, lambda row: f"expected a 0 or 1 for each label, got {row_text(labels[row])}"
            )
        if task.label_output:
            answers, bad = _indicators(self._matrix(task.label_output))
            self._flag_output(bad, task.label_output, "a 0 or 1 for each label")
        scores = self._read_scores(task.score_output) if task.score_output else np.empty((self.rows, 0))
        self._classified = (task.classes.names, truth, answers, scores)

    def _read_classes(self, labels: Array | None) -> None:
        task = self.task
        answers = as_matrix(self.outputs[task.label_output]) if task.label_output else None
        if task.joins_labels and answers is not None and labels is not None:
            answers, labels = joined(answers), joined(labels)
        classes = task.classes or classes_in(*(m[:, 0] for m in (labels, answers) if m is not None))
        truth = predicted = None
        if labels is not None:
            if labels.shape[1] not in (1, len(task.classes or ())):
                hot = (
                    (len(classes), " for one-hot")
                    if task.classes
                    else (Option("classes"), " for one-hot labels")
                )
                raise InvalidInput("expected one value in a label (or ", *hot, f"), got {labels.shape[1]}")
            truth = classes.encode(labels)
            if task.undecided:
                self.has_other_labels = bool((truth == NO_CLASS).any())
            elif task.classes is None:
                self._flag(truth == NO_CLASS, True, lambda row: "expected a class, got no label")
            else:
                self._flag(truth == NO_CLASS, True, lambda row: classes.label_error(labels[row]))
        if task.label_output and answers is not None:
            predicted = (task.emitted or classes).encode(answers)
            unknown = predicted == NO_CLASS
            if task.emitted and unknown.any():
                # Not a bad row: the classes are mismatched, and skipping would leave wrong answers counted.
                signed = len(classes) == 2 and row_text(answers[unknown][0]) == "-1"
                raise InvalidInput(
                    f"output {task.label_output!r}: expected one of {value_list(task.emitted.names)}, "
                    f"got {row_text(answers[unknown][0])}; see ",
                    Option("output"),
                    " and ",
                    Option("classes", "-1,1" if signed else None),
                )
            self._flag_output(unknown, task.label_output, "a class")
        scores = self._read_scores(task.score_output) if task.score_output else np.empty((self.rows, 0))
        self._classified = (classes.names, np.empty(0) if truth is None else truth, predicted, scores)

    def _read_scores(self, name: str) -> Array:
        scores = self._matrix(name)
        scores = for_row_work(scores.astype(np.promote_types(scores.dtype, np.float32), copy=False))
        top = scores.max(axis=1)
        self._flag_output(~np.isfinite(top), name, "finite scores")
        if self.task.options.scores != LOGITS:
            probable = (scores.min(axis=1) >= -_RANGE_SLACK) & (top <= 1 + _RANGE_SLACK)
            if self.task.options.scores == PROBABILITIES:
                self._flag_output(~probable, name, "probabilities from 0 to 1", "; see ", Option("scores"))
                return scores
            self.is_beyond_one = not probable.all()
            if scores.shape[1] > 1 and not self.task.multilabel and probable.any():
                with np.errstate(invalid="ignore", over="ignore"):
                    probable &= np.abs(row_sums(scores) - 1) <= _SUM_SLACK
            self.improbable_rows = self.rows - int(np.count_nonzero(probable))
        return scores


def _indicators(matrix: Array) -> tuple[Array, Array]:
    """Where the matrix holds 1, and the rows that hold anything but 0 and 1."""
    numbers = as_numbers(matrix)
    return numbers == 1, np.asarray(((numbers != 0) & (numbers != 1)).any(axis=1))


def _out_of_range(matrix: Array) -> Array:
    return np.asarray(~(np.abs(matrix) < _LARGEST_VALUE).all(axis=1))


class OutputReader:
    """One model's task, and the interpretations of its outputs that the rows so far allow."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        classes: Sequence[object] | None,
        options: Options,
        asked: Collection[str] | None,
    ) -> None:
        self._specs = candidates(specs, options.output)
        self.options, self._settings = options, (classes, options, asked)
        self.task: Task | None = None
        self.rows = self._improbable_rows = 0
        self._has_other_labels = self._is_beyond_one = False
        self.sanity_checks = SanityChecks(classes if options.classes is None else None)

    def task_from_signature(self, label_width: int) -> Task | None:
        """The task, if the signature is enough to tell. A wrong option then fails before any work."""
        known = all(map(width_of, self._specs)) and not any(map(may_be_multilabel, self._specs))
        return Task(self._specs, *self._settings, label_width) if known else None

    def read(self, outputs: Tensors, labels: Array | None) -> CheckedBatch:
        label_width = 0 if labels is None else labels[:1].size
        task = self.task
        if task is None:
            specs = [TensorSpec(s.name, s.dtype, (None, *outputs[s.name].shape[1:])) for s in self._specs]
            task = Task(specs, *self._settings, label_width)
        _check_alike(task, task.width, label_width)
        return CheckedBatch(task, outputs, labels, self._has_other_labels)

    def observe(self, batch: CheckedBatch) -> None:
        self.task = batch.task
        self.rows += batch.rows
        self._improbable_rows += batch.improbable_rows
        self._is_beyond_one |= batch.is_beyond_one
        self._has_other_labels |= batch.has_other_labels
        self.sanity_checks.add(batch.task, batch.outputs, batch.labels)

    def merge(self, other: "OutputReader") -> None:
        if self.task and other.task:
            _check_alike(self.task, other.task.width, other.task.label_width)
        self.task = self.task or other.task
        self.rows += other.rows
        self._improbable_rows += other._improbable_rows
        self._is_beyond_one |= other._is_beyond_one
        self._has_other_labels |= other._has_other_labels
        self.sanity_checks.merge(other.sanity_checks)

    @property
    def interpretations(self) -> list[str]:
        """Those that no row has ruled out, the preferred one first."""
        task, interpretations = self.task, []
        if task and task.classifies and not self._has_other_labels:
            interpretations = [CLASSES] if task.score_output is None else self._of_scores
        return [*interpretations, VALUES] if task and task.regresses else interpretations

    @property
    def _of_scores(self) -> list[str]:
        if self.options.scores != "auto":
            return [self.options.scores]
        return [LOGITS] if self._improbable_rows else [PROBABILITIES, LOGITS]

    def check_logits(self) -> None:
        """Refuse to take scores for logits unless the rows show it. A softmax of probabilities is wrong."""
        task = self.task
        if task is None or self.options.scores != "auto":
            return
        # Logits hardly ever sum to 1, but a lone one often lies in [0, 1].
        odds = 2 if task.width > 1 and not task.multilabel else 10
        if not self._is_beyond_one:
            why = f"lies in [0, 1], but {self._improbable_rows:,} of {self.rows:,} rows do not sum to 1"
        elif odds * self._improbable_rows < self.rows:
            why = f"holds probabilities, except in {self._improbable_rows:,} of {self.rows:,} rows"
        else:
            return
        raise InvalidInput(
            f"the output {task.value_output!r} {why}. Give ",
            Option("scores", PROBABILITIES),
            " to judge the values as they are"
            + ", with any outside [0, 1] as bad rows" * self._is_beyond_one,
            *[", ", Option("task", "regression"), " if they are amounts"] * task.undecided,
            ", or ",
            Option("scores", LOGITS),
            " if they are logits",
        )

    def interpretations_for(self, kind: str) -> list[str]:
        """Those under which a metric of this kind is accumulated."""
        if kind == RANKS:  # a lone score gives the same order under all
            return self._of_scores if self.task and self.task.width == 2 else [VALUES]
        return [each for each in self.interpretations if (each == VALUES) == (kind == VALUES)]

    def notes(self) -> list[str]:
        """The choices that were made for the user, each with the option that overrides it."""
        task, notes = self.task, []
        if task is None or not self.interpretations:
            return []
        interpretation = self.interpretations[0]
        if task.undecided and interpretation == VALUES:
            rule = "0 or 1" if task.width == 1 else "one-hot"
            notes.append(f"Judged as a regressor, as not every label is {rule} (the task option overrides).")
        elif task.undecided:
            notes.append("Judged as a classifier, as every label is 0 or 1 (the task option overrides).")
        if task.joins_labels or task.multilabel:
            hint = " (for labels of 0 and 1, set task to multilabel to judge each)" * task.joins_labels
            notes.append(f"A row is right only if all {task.width} of its labels are{hint}.")
        elif interpretation == CLASSES and task.classes is None and task.label_width:
            notes.append(
                "The model lists no classes, so the labels were not checked against any "
                "(the classes option names them; set task to regression to judge amounts)."
            )
        if interpretation in (PROBABILITIES, LOGITS):
            rule = "lie in [0, 1]" + " and sum to 1" * (task.width > 1 and not task.multilabel)
            why = f"all rows {rule}"
            if interpretation == LOGITS:
                why = f"{self._improbable_rows:,} of {self.rows:,} rows do not {rule}"
            why = (
                f", as {why} (the option 'scores' can say otherwise)" if task.options.scores == "auto" else ""
            )
            notes.append(f"The output {task.score_output!r} was read as {interpretation}{why}.")
        return notes + self.sanity_checks.notes(task, self.rows)


def _check_alike(task: Task, width: int, label_width: int) -> None:
    if width != task.width:
        raise ModelError(f"expected {task.width} values in every row of the output, got {width} in some")
    if label_width != task.label_width and (task.classifies or task.regresses):
        raise InvalidInput(f"expected {task.label_width} values in every label, got {label_width} in some")


def good_batches(
    readers: Sequence[OutputReader],
    outputs: Sequence[Tensors],
    labels: Array | None,
    skip_bad: bool,
    roles: RowRoles,
) -> tuple[list[CheckedBatch], Array, RowRoles]:
    """Each model's batch of the rows that all can judge (none if there is none), their indices and roles."""
    lengths = {len(array) for tensors in outputs for array in tensors.values()}
    if len(lengths := lengths if labels is None else lengths | {len(labels)}) > 1:
        raise ModelError(f"expected outputs and labels of one length, got {value_list(sorted(lengths))} rows")
    kept = np.arange(lengths.pop())
    roles = roles.checked(readers[0].options, len(kept))
    while len(kept):
        batches = [reader.read(tensors, labels) for reader, tensors in zip(readers, outputs, strict=True)]
        problems = [batch.first_bad for batch in batches if batch.first_bad]
        if unusable := roles.problems(readers[0].options):
            problems.append(BadRow(unusable[min(unusable)], min(unusable), False))
        if not problems:
            return batches, kept, roles
        if not skip_bad:
            raise min(problems, key=lambda problem: problem.position)
        good = ~np.logical_or.reduce([batch.bad for batch in batches])
        good[list(unusable)] = False
        outputs = [{name: array[good] for name, array in tensors.items()} for tensors in outputs]
        labels, kept = None if labels is None else labels[good], kept[good]
        roles = roles.take(good)
    return [], kept, roles
