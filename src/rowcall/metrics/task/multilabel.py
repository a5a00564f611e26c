"""One batch of a model that gives each row any number of labels."""

from functools import cached_property

import numpy as np

from rowcall.metrics.accumulators.curves import probability_keys, score_keys
from rowcall.metrics.accumulators.sums import row_sums
from rowcall.metrics.task.labels import Label
from rowcall.metrics.task.predictions import log_loss
from rowcall.metrics.task.task import LOGITS, Task
from rowcall.tensors import Array


class MultiLabelled:
    """As `Classified`, where `truth`, `answer` and the scores have a column for each label."""

    def __init__(
        self,
        task: Task,
        interpretation: str,
        names: list[Label],
        truth: Array,
        answers: Array | None,
        scores: Array,
    ) -> None:
        self.names, self.truth = names, truth
        self._task, self._answers, self._scores = task, answers, scores
        self._are_logits = interpretation == LOGITS

    @cached_property
    def _probabilities(self) -> Array:
        scores = np.ascontiguousarray(self._scores, np.float64)
        return _sigmoid(scores) if self._are_logits else scores

    @cached_property
    def answer(self) -> Array:
        if self._answers is not None:
            return self._answers
        cut = 0.5 if self._task.options.threshold is None else self._task.options.threshold
        return self._probabilities >= (cut if self._are_logits else float(self._scores.dtype.type(cut)))

    @cached_property
    def correct(self) -> Array:
        return np.asarray((self.answer == self.truth).all(axis=1))

    def measure(self, name: str, k: int) -> Array:
        if name == "correct":
            return self.correct
        if name == "hamming":
            return self._mean(self.answer != self.truth)
        if name == "brier":
            return self._mean((self._probabilities - self.truth) ** 2)
        if name == "loss":
            signed = np.where(self.truth, self._scores, -self._scores).astype(np.float64)
            right = _sigmoid(signed) if self._are_logits else signed + ~self.truth
            return self._mean(log_loss(right))
        sides = self.answer & self.truth, self.answer, self.truth
        if name == "indicators":
            return np.concatenate(sides, axis=1)
        hits, claimed, actual = (side.sum(axis=1) for side in sides)
        base = {"precision": claimed, "recall": actual, "f1": (claimed + actual) / 2}[name]
        return np.asarray(hits / np.where(base, base, 1))

    def _mean(self, matrix: Array) -> Array:
        return row_sums(matrix) / len(self.names)

    def ranking(self, code: int) -> tuple[Array, Array]:
        keys = score_keys if self._are_logits else probability_keys
        return keys(self._scores[:, code].astype(np.float64)), self.truth[:, code]

    @property
    def severity(self) -> Array:
        return self.measure("loss" if self._task.score_output else "hamming", 0)

    def describe(self, row: int) -> tuple[Label, Label]:
        return self.named(self.truth[row]), self.named(self.answer[row])

    def score(self, row: int) -> None:
        """No one probability stands for a row."""

    def named(self, row: Array) -> str:
        return ", ".join(str(self.names[code]) for code in np.flatnonzero(row)) or "(none)"


def _sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits)))
