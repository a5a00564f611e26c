"""Signs that a model was misread, which only all the rows together can give."""

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.metrics.task.labels import Classes, Label, abridged, as_matrix, as_numbers, classes_in, in_order
from rowcall.metrics.task.task import LOGITS, VALUES, Task
from rowcall.tensors import Array, Tensors


class Doubts:
    """Holds only counts, sets and facts about every row, so that it merges in any order."""

    def __init__(self) -> None:
        self._contradicted = 0
        self._facts: dict[str, bool] = {}
        self._labels: set[Label] = set()
        self._answers: set[Label] = set()

    def add(self, task: Task, outputs: Tensors, labels: Array | None) -> None:
        if task.own_answer and task.score_output and task.emitted and task.width > 1:
            self._contradicted += contradicted(
                outputs[task.own_answer], outputs[task.score_output], task.emitted
            )
        if task.score_output and task.width == 1:
            self._note("whole scores", _whole(outputs[task.score_output]))
        if labels is None:
            return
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

    def merge(self, other: "Doubts") -> None:
        self._contradicted += other._contradicted
        self._labels |= other._labels
        self._answers |= other._answers
        for fact, holds in other._facts.items():
            self._note(fact, holds)

    def check(self, task: Task, reading: str) -> None:
        """Refuse a guess that would give numbers without meaning."""
        output, fact = f"the output {task.value_output!r}", self._facts.get
        like_classes = fact("1 or 2") or fact("-1 or 1") or (fact("probabilities") and fact("whole labels"))
        if reading == VALUES and like_classes:
            raise InvalidInput(
                f"{output} may score classes, but not every label is "
                f"{'0 or 1' if task.width == 1 else 'one-hot'}. Give --classes to say what the data calls "
                "them (--classes 1,2), --task classification to find stray labels, or --task regression"
            )
        if reading == LOGITS and task.options.scores == "auto" and fact("whole scores"):
            raise InvalidInput(
                f"{output} holds only whole numbers, so it may be classes rather than scores. Have the model "
                "give classes as integers or text, or give --scores logits"
            )
        labels, answers = in_order(self._labels), in_order(self._answers)
        decimals = any(isinstance(label, float) for label in self._labels - self._answers)
        if labels and (self._labels.isdisjoint(answers) or _renumbered(labels, answers) or decimals):
            raise InvalidInput(
                f"{output} holds {abridged(answers)}, but the labels are {abridged(labels)}. Give --classes "
                "to say what the data calls the model's classes 0, 1, ..., --task regression if these are "
                "amounts, or --task classification to judge them as they are"
            )

    def notes(self, task: Task, rows: int) -> list[str]:
        if 2 * self._contradicted <= rows:
            return []
        return [
            f"The scores in {task.score_output!r} contradict the model's own {task.own_answer!r} in "
            f"{self._contradicted:,} of {rows:,} rows, so do not trust what is computed from them."
        ]


def contradicted(answers: Array, scores: Array, classes: Classes) -> int:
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
