"""Checks over all the rows that the model's outputs were interpreted correctly."""

from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.task.labels import (
    Classes,
    Label,
    as_matrix,
    as_numbers,
    classes_in,
    sort_labels,
    value_list,
)
from rowcall.metrics.task.task import LOGITS, VALUES, Task
from rowcall.models.model import ClassNumbers
from rowcall.tensors import Array, Tensors


class SanityChecks:
    """Holds only counts, sets and facts about every row, so that it merges in any order."""

    def __init__(self, classes: Sequence[object] | None = None) -> None:
        # Only labels that hold every one of the model's class numbers show that they mean the same.
        self._unconfirmed = set(classes) if isinstance(classes, ClassNumbers) else set()
        self._contradicted = 0
        self._facts: dict[str, bool] = {}
        self._labels: set[Label] = set()
        self._answers: set[Label] = set()
        self.is_regressor = False  # the model says so

    def add(self, task: Task, outputs: Tensors, labels: Array | None) -> None:
        if task.model_label_output and task.score_output and task.emitted and task.width > 1:
            self._contradicted += count_contradictions(
                outputs[task.model_label_output], outputs[task.score_output], task.emitted
            )
        if task.classifies and task.score_output and task.width == 1:
            self._note("whole scores", _whole(outputs[task.score_output]))
        if labels is None:
            return
        if self._unconfirmed:
            by_number = task.classifies and task.label_width == 1
            self._unconfirmed -= (
                set(as_numbers(as_matrix(labels)).ravel().tolist()) if by_number else self._unconfirmed
            )
        if task.undecided:
            values, targets = outputs[task.value_output], as_numbers(as_matrix(labels))
            self._note("probabilities", (values >= 0) & (values <= 1))
            self._note("whole labels", _whole(targets))
            self._note("1 or 2", (targets == 1) | (targets == 2))
            self._note("-1 or 1", abs(targets) == 1)
        elif task.label_output and task.classes is None and task.options.task == "auto":
            self._labels.update(classes_in(labels.ravel()).names)
            self._answers.update(classes_in(outputs[task.label_output].ravel()).names)

    def _note(self, fact: str, holds: Array | bool) -> None:
        self._facts[fact] = self._facts.get(fact, True) and bool(np.all(holds))

    def merge(self, other: "SanityChecks") -> None:
        self._contradicted += other._contradicted
        self._unconfirmed &= other._unconfirmed
        self._labels |= other._labels
        self._answers |= other._answers
        for fact, holds in other._facts.items():
            self._note(fact, holds)

    def check(self, task: Task, interpretation: str) -> None:
        """Refuse a guessed task whose metrics would be meaningless."""
        output, fact = f"the output {task.value_output!r}", self._facts.get
        if self._unconfirmed:
            raise InvalidInput(
                "the model's file numbers its classes from 0 and does not hold their names. No label is "
                f"{value_list(sorted(self._unconfirmed))}, so the labels may count in another way. Give ",
                Option("classes"),
                " to say what the data calls them, in their sorted order, such as ",
                Option("classes", f"0..{max(task.width, 2) - 1}"),
            )
        like_classes = fact("1 or 2") or fact("-1 or 1") or (fact("probabilities") and fact("whole labels"))
        if interpretation == VALUES and like_classes and not self.is_regressor:
            raise InvalidInput(
                f"{output} may score classes, but not every label is "
                f"{'0 or 1' if task.width == 1 else 'one-hot'}. Give ",
                Option("classes"),
                " to say what the data calls them (",
                Option("classes", "1,2"),
                "), ",
                Option("task", "classification"),
                " to find stray labels, ",
                *[Option("task", "multilabel"), " if a row may have several, "] * (task.width > 1),
                "or ",
                Option("task", "regression"),
            )
        if interpretation == LOGITS and task.options.scores == "auto" and fact("whole scores"):
            raise InvalidInput(
                f"{output} holds only whole numbers, so it may be classes rather than scores. Have the model "
                "give classes as integers or text, or give ",
                Option("scores", "logits"),
            )
        labels, answers = sort_labels(self._labels), sort_labels(self._answers)
        decimals = any(isinstance(label, float) for label in self._labels - self._answers)
        if labels and (self._labels.isdisjoint(answers) or _renumbered(labels, answers) or decimals):
            raise InvalidInput(
                f"{output} holds {value_list(answers)}, but the labels are {value_list(labels)}. Give ",
                Option("classes"),
                " to say what the data calls the model's classes 0, 1, ..., ",
                Option("task", "regression"),
                " if these are amounts, or ",
                Option("task", "classification"),
                " to judge them as they are",
            )

    def check_scores(self, task: Task, rows: int) -> None:
        """Before a metric is computed from the scores."""
        if 2 * self._contradicted > rows:
            raise InvalidInput(
                f"{self._contradiction(task, rows)}. Judge one of them alone, with ",
                *(Option("output", task.model_label_output), " or ", Option("output", task.score_output)),
            )

    def notes(self, task: Task, rows: int) -> list[str]:
        return [f"Note that {self._contradiction(task, rows)}."] if 2 * self._contradicted > rows else []

    def _contradiction(self, task: Task, rows: int) -> str:
        return (
            f"the scores in {task.score_output!r} contradict the model's own {task.model_label_output!r} in "
            f"{self._contradicted:,} of {rows:,} rows"
        )


def count_contradictions(answers: Array, scores: Array, classes: Classes) -> int:
    """The number of rows whose label output is not among their top scores."""
    codes, scores = classes.encode(as_matrix(answers)), as_matrix(scores)
    below = scores[np.arange(len(scores)), codes] < scores[np.arange(len(scores)), scores.argmax(axis=1)]
    return int(np.count_nonzero(below & (codes >= 0)))


def _whole(values: Array) -> Array:
    return np.asarray(values == np.floor(values))


def _renumbered(labels: list[Label], answers: list[Label]) -> bool:
    """Whether two sorted lists look like the same classes, numbered in two ways."""
    shifts = [
        a - b for a, b in zip(labels, answers, strict=False) if isinstance(a, int) and isinstance(b, int)
    ]
    return (
        len(labels) == len(answers) == len(shifts)
        and any(shifts)
        and (len(shifts) == 2 or len(set(shifts)) == 1)
    )
