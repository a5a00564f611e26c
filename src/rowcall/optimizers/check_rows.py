"""The rows on which candidates are checked."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rowcall.errors import RowcallError
from rowcall.models.example_file import read_example
from rowcall.models.model import Model, method_taking
from rowcall.optimizers.network import network_of
from rowcall.optimizers.sentences import partners, texts
from rowcall.tensors import Tensors, join_rows, row_count, row_shapes, size_in_bytes, take_rows
from rowcall.tensors.methods import DEFAULT

ENOUGH = 200  # different real rows, for a candidate that may change answers
MOST = 1000
_MOST_BYTES = 32 << 20


@dataclass(frozen=True)
class CheckRows:
    """Different real rows in groups of one shape, the largest first."""

    groups: Sequence[Tensors]
    source: str
    given: Sequence[Tensors]
    """The groups of the user's own rows, without the built-in ones."""
    digest: str
    """The digest of the user's rows. It is empty if there are none."""
    method: str = DEFAULT
    """The method that takes these rows."""

    @property
    def count(self) -> int:
        return sum(map(row_count, self.groups))


def check_rows(model: Model, given: Sequence[Tensors], source: str) -> CheckRows:
    """Some of the user's rows, evenly spread. A text model that has too few gets the built-in sentences.

    Unless the user's rows are tensors, a model is checked through its natural method.
    """
    tensors = [rows for rows in given if method_taking(model, rows) is model]
    method = DEFAULT if tensors else checked_method(model)
    model, given = model.methods[method], tensors if method == DEFAULT else given
    size = sum(map(size_in_bytes, given)) / max(1, sum(map(row_count, given)))
    groups, digest = _different(given, int(np.clip(_MOST_BYTES / max(size, 1), ENOUGH * 1.1, MOST)))
    given, sources = groups, [source] if groups else []
    specs = model.signature.inputs
    takes_text = model.traits.count_tokens and all(spec.dtype.kind == "U" for spec in specs)
    if takes_text and sum(map(row_count, groups)) < ENOUGH:
        built_in = {s.name: np.array(partners() if n else texts(), object) for n, s in enumerate(specs)}
        groups, _ = _different([*groups, built_in], MOST)
        sources.append("built-in sentences")
    return CheckRows(groups, " and ".join(sources) or "made-up rows", given, digest, method)


def checked_method(model: Model) -> str:
    """The natural method, if it runs the network as its part and the bounds can judge its answers."""
    name, method = next(iter(model.methods.items()))
    is_comparable = all(spec.dtype.kind in "biufU" for spec in method.signature.outputs)
    return name if is_comparable and network_of(method) is network_of(model) else DEFAULT


def example_rows(model: Model, example: object) -> list[Tensors]:
    if example is None:
        return []
    if isinstance(example, Path):
        example = read_example(example)
    signature = model.signature
    if isinstance(example, tuple) and len(example) == len(signature.inputs):  # a module's arguments
        with suppress(RowcallError):
            return [signature.check({s.name: a for s, a in zip(signature.inputs, example, strict=True)})]
    return [method_taking(model, example).signature.check(example)]


def thinned(groups: Sequence[Tensors], most: int) -> list[Tensors]:
    """At most so many rows, evenly spread."""
    counts = [row_count(group) for group in groups]
    picks = np.linspace(0, sum(counts) - 1, min(most, sum(counts))).round().astype(int)
    starts = np.cumsum([0, *counts])
    places = [
        picks[(start <= picks) & (picks < start + n)] - start
        for start, n in zip(starts, counts, strict=False)
    ]
    return [take_rows(group, rows) for group, rows in zip(groups, places, strict=True) if len(rows)]


def _different(groups: Sequence[Tensors], most: int) -> tuple[list[Tensors], str]:
    """The rows without repeats, grouped by shape, and their digest."""
    by_shape: dict[object, dict[bytes, Tensors]] = {}
    for group in thinned(groups, 20 * most):
        for row in (take_rows(group, slice(n, n + 1)) for n in range(row_count(group))):
            values = (repr(a.tolist()).encode() if a.dtype.hasobject else a.tobytes() for a in row.values())
            identity = hashlib.sha256(b"".join(values)).digest()
            by_shape.setdefault(row_shapes(row), {})[identity] = row
    joined = thinned([join_rows(list(rows.values())) for rows in by_shape.values()], most)
    digest = hashlib.sha256(b"".join(identity for rows in by_shape.values() for identity in rows))
    return sorted(joined, key=row_count, reverse=True), digest.hexdigest() if joined else ""
