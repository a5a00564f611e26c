"""Labels as files hold them, turned into class numbers or regression targets."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.tensors import Array, listed
from rowcall.tensors.categorical import Categorical

Label = str | int | float
NO_CLASS = -1

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_TRUTH = {"false": 0, "true": 1}


def to_python(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def canonical(value: object) -> Label | None:
    """One form for 1, 1.0, True, "1" and " 1.0". None stands for a missing label."""
    value = to_python(value)
    if isinstance(value, str):
        text = value.strip()
        if _INTEGER.fullmatch(text):
            return int(text)
        if not _DECIMAL.fullmatch(text):
            return _TRUTH.get(text.lower(), text or None)
        value = float(text)
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if math.isfinite(value) else None
    if isinstance(value, int):
        return int(value)
    return None if value is None else canonical(str(value))


def group_name(value: object) -> Label | None:
    """Text stays as typed. 1.0 becomes 1, or the name would depend on which of the two came first."""
    value = to_python(value)
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    return value if value is None or isinstance(value, str | int) else str(value)


def sort_labels(names: Iterable[Any]) -> list[Any]:
    """Numbers, then text, then None."""
    return sorted(names, key=lambda name: (name is None, isinstance(name, str), name))


def distinct(column: Array) -> tuple[list[Any], Array]:
    """The different values of a column, and each row's index among them."""
    if isinstance(column, Categorical):
        used = column.compacted()
        names, places = distinct(used.dictionary)
        return names, places.take(used.codes)
    if column.dtype.kind in "biuf":
        values, indices = np.unique(column, return_inverse=True)
        return values.tolist(), indices
    items = column.tolist()
    try:
        index = {value: i for i, value in enumerate(dict.fromkeys(items))}
    except TypeError:
        return items, np.arange(len(items))
    return list(index), np.fromiter(map(index.__getitem__, items), np.intp, len(items))


def _mapped(column: Array, function: Callable[[Any], float], dtype: type) -> Array:
    values, indices = distinct(column)
    mapped: Array = np.array([function(value) for value in values], dtype)[indices]
    return mapped


def as_matrix(values: Array) -> Array:
    """One row of values for each row, with None in place of a masked value."""
    if isinstance(values, Categorical):
        return values.reshape(len(values), -1)
    if np.ma.is_masked(values):
        values = np.where(np.ma.getmaskarray(values), np.array(None), np.asarray(values).astype(object))
    return np.asarray(values).reshape(len(values), -1)


def as_numbers(matrix: Array) -> Array:
    """`matrix` as doubles, with NaN for what is not a number."""
    if isinstance(matrix, Categorical):
        return as_numbers(matrix.dictionary).take(matrix.codes)
    if matrix.dtype.kind not in "mM":  # NumPy would count a date's ticks.
        with suppress(TypeError, ValueError, OverflowError):
            return matrix.astype(np.float64)
    return _mapped(matrix.ravel(), _number, np.float64).reshape(matrix.shape)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return _TRUTH.get(str(to_python(value)).strip().lower(), math.nan)


class Classes:
    """The classes, in the order of the score columns.

    Classes that share a name, as ImageNet's two cranes do, are called "crane (134)" and "crane (517)".
    A label may then be a class's number.
    """

    def __init__(self, names: Iterable[object]) -> None:
        names = [to_python(name) for name in names]
        self.repeated = {name for name, count in Counter(names).items() if count > 1}
        self.names: list[Label] = [
            f"{name} ({code})" if name in self.repeated else to_python(name)
            for code, name in enumerate(names)
        ]
        self._exact = {name: code for code, name in enumerate(self.names)}
        self._loose: dict[Label | None, int] = {}
        for code, key in enumerate(map(canonical, self.names)):
            # If both "1.1" and "1.10" are classes, the number 1.1 matches neither.
            self._loose[key] = NO_CLASS if key is None or key in self._loose else code
        if self.repeated and all(isinstance(canonical(name), str) for name in names):
            self._loose |= {code: code for code in range(len(names))}
        self._are_codes = self.names == list(range(len(self.names)))

    def __len__(self) -> int:
        return len(self.names)

    def alias(self, label: Label, code: int) -> None:
        """Let one more label stand for a class."""
        self._loose[label], self._are_codes = code, False

    def code(self, label: object) -> int:
        label = to_python(label)
        if isinstance(label, str) and label in self._exact:
            return self._exact[label]
        return self._loose.get(canonical(label), NO_CLASS)

    def encode(self, labels: Array) -> Array:
        """The class number of each row of a matrix of plain or one-hot labels, or NO_CLASS."""
        if labels.shape[1] > 1:
            numbers = as_numbers(labels)
            one_hot = ((numbers == 1).sum(axis=1) == 1) & ((numbers != 0).sum(axis=1) == 1)
            return np.where(one_hot, numbers.argmax(axis=1), NO_CLASS)
        column = labels[:, 0]
        if self._are_codes and column.dtype.kind in "iu":
            return np.where((column >= 0) & (column < len(self)), column.astype(np.intp), NO_CLASS)
        return _mapped(column, self._code_as_typed, np.intp)

    def _code_as_typed(self, label: object) -> int:
        """A folder called "Tabby_cat" is the class "tabby, tabby cat", unless another has that name too."""
        if (code := self.code(label)) != NO_CLASS:
            return code
        codes = self._by_words.get(_words(label), ())
        return min(codes) if len(codes) == 1 else NO_CLASS

    @cached_property
    def _by_words(self) -> dict[str, set[int]]:
        """Empty unless some class has several names, as ImageNet's do."""
        found: dict[str, set[int]] = {}
        for code, name in enumerate(self.names) if any(", " in str(n) for n in self.names) else ():
            name = str(name).removesuffix(f" ({code})")
            for words in map(_words, [name, *name.split(", ")]):
                found.setdefault(words, set()).add(code)
        return found

    def check_order(self, own: "Classes") -> None:
        """Refuse the model's `own` classes in another order: names apply by position, so they would swap."""
        codes = [own.code(name) for name in self.names]
        if codes != sorted(codes) == list(range(len(own))):
            raise InvalidInput(
                Option("classes"),
                f": these are the model's own classes, {value_list(own.names)}, in another order, "
                "which would swap them. Leave it out; to choose the positive class, give ",
                Option("positive"),
            )

    def label_error(self, label: Array) -> InvalidInput:
        """Why one row's label is none of these classes, and the option that would make it one."""
        if len(label) > 1:
            return InvalidInput(
                f"expected a one-hot label (a single 1 among zeros), got {value_list(label.tolist())}; "
                "if a row may have several labels, pass ",
                Option("task", "multilabel"),
            )
        value, count = canonical(label[0]), len(self)
        expected = f"expected one of the classes {value_list(self.names)}"
        if value is None:
            return InvalidInput(f"{expected}, got no label")
        if value in self.repeated:
            return InvalidInput(
                f"several classes are called {value!r}: label the rows with class numbers, or give each "
                "class its own name with ",
                Option("classes"),
            )
        fix: tuple[object, ...]
        typed = f" {_words(value)} "
        near = [code for words, codes in self._by_words.items() if typed in f" {words} " for code in codes]
        if near:
            fix = (f"it may mean {value_list([self.names[code] for code in sorted(set(near))])}",)
        elif value == count:
            fix = "if the labels count from 1, pass ", Option("classes", f"1..{count}")
        elif value == -1 and count == 2:
            fix = "if the labels are -1 and 1, pass ", Option("classes", "-1,1")
        elif isinstance(value, int) and 0 <= value < count:
            fix = (
                "if the labels number the classes in that order, pass ",
                Option("classes", f"0..{count - 1}"),
            )
        else:
            fix = Option("classes", "A,B,..."), " says what the data calls each class, in that order"
        return InvalidInput(f"{expected}, got {to_python(label[0])!r:.80}; ", *fix)


def _words(name: object) -> str:
    return " ".join(re.split(r"[\s_,-]+", str(to_python(name)).strip().casefold()))


def joined(matrix: Array) -> Array:
    """Each row's several labels as one, such as "(1, 0, 1)". It is missing if any of them is."""
    rows = (tuple(map(canonical, row)) for row in matrix.tolist())
    return np.array([[None if None in row else f"({', '.join(map(str, row))})"] for row in rows], object)


def classes_in(*columns: Array) -> Classes:
    """The classes that occur in some columns, for a model that lists none."""
    found = {canonical(value) for column in columns for value in distinct(column)[0]}
    return Classes(sort_labels(found - {None}))


def value_list(values: Sequence[object]) -> str:
    return listed(values) if len(values) <= 12 else f"{listed(values[:6])}, ..., {values[-1]!r}"
