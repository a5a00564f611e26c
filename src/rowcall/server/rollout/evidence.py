"""Compares a shadow's answers with the default's, by the code of `compare`. Each distinct row counts once."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from os.path import commonprefix
from typing import Any

import numpy as np

from rowcall.cache.entries import keys_of
from rowcall.checks.closeness import compare, users_tolerance
from rowcall.engine.serving_engine import VersionHandle
from rowcall.errors import RowcallError
from rowcall.metrics.comparison import Comparison, PickedClasses
from rowcall.metrics.options import Options
from rowcall.server.errors import message_of
from rowcall.server.rollout.policy import Figures, class_difference
from rowcall.server.rollout.settings import PromotionRule
from rowcall.server.rollout.tallies import ClassTally, Scale
from rowcall.tensors import Array, Tensors, TensorSpec, loose_row_count, misaligned, shape_text, take_rows

_REMEMBERED_ROWS = 100_000  # or as many as promotion needs. A row after those counts each time that it comes
_MAX_COMPARISONS = 32
_DIFFERING_ROWS = 10
_LARGEST_SHOWN = 1000  # characters of one value
_OTHER_FORM = "its outputs have other shapes or classes"


class Evidence:
    """One thread uses it. If `keeps_rows()`, it keeps the last few rows on which the versions differ."""

    def __init__(self, rule: PromotionRule, keeps_rows: Callable[[], bool]) -> None:
        self._rule, self._keeps_rows, self._seen = rule, keeps_rows, set[int]()
        # Requests differ in their signature and in the outputs that they ask for. Each kind has its own.
        self._comparisons: dict[Hashable, Comparison] = {}
        self._differing = deque[dict[str, dict[str, Any]]](maxlen=_DIFFERING_ROWS)
        self._bad_in_both = self._repeated = self._errors = self._skipped = 0
        # For the outputs that a comparison leaves out: the rows that differ only there, and by how much.
        self._differ_elsewhere, self._largest_elsewhere = 0, dict[str, float]()
        self._scales = defaultdict[str, Scale](Scale)
        # By output, and under None for the class that each version picks.
        self._classes = defaultdict[str | None, ClassTally](ClassTally)
        self._timed, self._seconds = 0, np.zeros(2)
        #: About the last error. It is logged, so it quotes no value.
        self.failure = self._error = ""

    def failed(self, rows: int, failure: str, error: BaseException | None = None) -> None:
        self._errors, self.failure = self._errors + rows, failure
        self._error = f"{message_of(error)}\n{failure}" if error and self._keeps_rows() else failure

    def skipped(self, rows: int) -> None:
        self._skipped += rows

    def timed(self, default_seconds: float, seconds: float) -> None:
        self._timed += 1
        self._seconds += default_seconds, seconds

    def add(
        self,
        default: VersionHandle,
        shadow: VersionHandle,
        inputs: Tensors,
        config: str,
        a: Tensors,
        b: Tensors,
    ) -> None:
        """`a` is the default's answer to `inputs`, and `b` is the shadow's."""
        rows = loose_row_count(inputs)
        if whole := not default.row_axis.row_for_row or bool(misaligned(inputs, rows) or misaligned(a, rows)):
            inputs, a, b, rows = _as_one_row(inputs), _as_one_row(a), _as_one_row(b), 1
        if (comparison := self._comparison(default, shadow, a, whole, rows)) is None:
            return
        new = self._new_rows(keys_of(b"", inputs, rows, config))
        self._repeated += rows - len(new)
        if not new:
            return
        try:
            if misaligned(b, rows):
                raise RowcallError
            a, b, bad = take_rows(a, new), take_rows(b, new), comparison.skipped
            picked: list[PickedClasses] = []
            agree = comparison.update(a, b, skip_bad=True, on_classes=picked.append)
            for each in picked:
                self._count_classes(each)
            on_values = not picked and comparison.skipped - bad < len(new)
            for name in [self._rule.output] if self._rule.output else a:
                if on_values or not comparison.compares(name) or _has_objects(a[name], b[name]):
                    agree = self._compare_values(name, a[name], b[name], agree)
            differing = np.flatnonzero(~agree)
        except RowcallError:
            self.failed(len(new), _OTHER_FORM)
            return
        # `compare` flattens rows and matches classes by name. Callers read each value by its place.
        classes = {tuple(side.classes) for side in (default, shadow) if side.classes is not None}
        if len(classes) > 1 or any(a[name].shape != b[name].shape for name in a):
            self.failed(len(new), _OTHER_FORM)
        if comparison.skipped > bad:  # a row with a NaN score agrees only if both answers are the same
            ours, theirs = (keys_of(b"", take_rows(side, differing), len(differing)) for side in (a, b))
            other = np.array([x != y for x, y in zip(ours, theirs, strict=True)])
            self._bad_in_both += len(differing) - int(other.sum())
            differing = differing[other]
        for row in differing[-_DIFFERING_ROWS:] if self._keeps_rows() else ():
            shown = {
                "inputs": _shown(inputs, new[row]),
                "default": _shown(a, row, b),
                "shadow": _shown(b, row, a),
            }
            self._differing.appendleft(shown)

    def figures(self) -> Figures:
        reports = [each.report() for each in self._comparisons.values() if each.rows]
        bad = sum(each.skipped for each in self._comparisons.values())
        rows = sum(report.rows for report in reports) + bad
        disagreements = sum(report.disagreements for report in reports) + bad - self._bad_in_both
        disagreements += self._differ_elsewhere
        largest = [report.max_difference for report in reports if report.max_difference is not None]
        classes = (class_difference(self._rule, each.counts()) for each in self._classes.values())
        default_seconds, seconds = (self._seconds / self._timed).tolist() if self._timed else (None, None)
        return Figures(
            rows=rows,
            disagreements=disagreements,
            agreement=(rows - disagreements) / rows if rows else None,
            agreement_on=max(reports, key=lambda report: report.rows).agreement_on if reports else None,
            max_difference=max([*largest, *self._largest_elsewhere.values()], default=None),
            class_difference=next(filter(None, classes), ""),
            errors=self._errors,
            error=self._error,
            skipped=self._skipped,
            repeated=self._repeated,
            seconds=seconds,
            default_seconds=default_seconds,
            differing_rows=tuple(self._differing),
        )

    def _count_classes(self, picked: PickedClasses) -> None:
        a, b, tally = picked.a.answer, picked.b.answer, self._classes[None]
        if a.ndim == 1:
            tally.add(map(picked.describe, range(len(a))))
        else:  # a row has several labels
            places = np.argwhere(a | b).tolist()
            tally.add((n if a[row, n] else None, n if b[row, n] else None) for row, n in places)

    def _compare_values(self, name: str, a: Array, b: Array, agree: Array) -> Array:
        """Returns which rows still agree.

        `compare` leaves some outputs out, and takes "007" and "7" for one class. Callers see both.
        It also lets any two small values agree, where here each column has its own scale.
        """
        if a.shape != b.shape:
            raise RowcallError
        gaps = compare(a, b, users_tolerance(self._rule.tolerance))
        close = gaps.close_rows
        if a.dtype.kind == "f":
            close &= (gaps.sizes <= self._rule.tolerance * self._scales[name].sizes(a)).all(axis=1)
        self._classes[name].add_values(a, b, close)
        self._differ_elsewhere += int((agree & ~close).sum())
        if not _has_objects(a, b):
            self._largest_elsewhere[name] = float(
                gaps.sizes.max(initial=self._largest_elsewhere.get(name, 0))
            )
        return np.asarray(agree & close)

    def _comparison(
        self, default: VersionHandle, shadow: VersionHandle, outputs: Tensors, whole: bool, rows: int
    ) -> Comparison | None:
        """None if these rows cannot be compared. They are then counted as skipped, or as errors."""
        rule, kind = self._rule, (default.signature.inputs, frozenset(outputs), whole)
        if kind in self._comparisons:
            return self._comparisons[kind]
        unasked = {spec.name for spec in default.signature.outputs} - outputs.keys()
        if rule.output in unasked or len(self._comparisons) >= _MAX_COMPARISONS:
            self.skipped(rows)
            return None
        a, b = ([s for s in side.signature.outputs if s.name in outputs] for side in (default, shadow))
        try:
            if whole:
                a, b = ([TensorSpec(spec.name, spec.dtype, None) for spec in side] for side in (a, b))
                options, classes_a, classes_b = Options(output=rule.output), None, None
            else:
                options = Options(task=rule.task, output=rule.output)
                classes_a, classes_b = default.classes, shadow.classes
            self._comparisons[kind] = Comparison(
                a, b, classes_a, classes_b, options, tolerance=rule.tolerance
            )
        except RowcallError as error:
            self.failed(rows, f"the outputs cannot be compared: {error}")
        return self._comparisons.get(kind)

    def _new_rows(self, keys: list[bytes]) -> list[int]:
        new = {key: row for row, key in enumerate(map(hash, keys)) if key not in self._seen}
        if len(self._seen) < max(_REMEMBERED_ROWS, self._rule.rows):
            self._seen.update(new)
        return list(new.values())


def _has_objects(*arrays: Array) -> bool:
    return any(array.dtype.hasobject for array in arrays)


def _as_one_row(tensors: Tensors) -> Tensors:
    """For a model whose outputs do not follow its input rows, a request is one row."""
    return {name: array[np.newaxis] for name, array in tensors.items()}


def _shown(tensors: Tensors, row: int, others: Tensors | None = None) -> dict[str, object]:
    one = slice(row, row + 1)
    return {name: _plain(array[one], (others or tensors)[name][one]) for name, array in tensors.items()}


def _plain(row: Array, other: Array) -> object:
    """The value of an array's only row as JSON holds it, or a description if it is large or binary."""
    if row.size == 1 and isinstance(value := row.item(), bytes):
        return f"<{len(value):,} bytes>"
    if row.size > _LARGEST_SHOWN or (row.dtype.hasobject and len(str(row.tolist())) > _LARGEST_SHOWN):
        return f"<a large value of shape {shape_text(row.shape[1:])}{_difference(row, other)}>"
    return row.tolist()[0]


def _difference(row: Array, other: Array) -> str:
    """Where a large value differs from the other version's: most, for numbers, and otherwise first."""
    if row.shape != other.shape:
        return ""
    if _has_objects(row, other):
        ours, theirs = (" ".join(map(str, side.flat)) for side in (row, other))
        place = len(commonprefix([ours, theirs]))  # noqa: RUF071
        return "" if ours == theirs else f", with {ours[place : place + 60]!r} at character {place:,}"
    gaps = compare(row, other, users_tolerance(0)).sizes
    return f", with {row.flat[gaps.argmax()]} at place {gaps.argmax():,}" if gaps.any() else ""
