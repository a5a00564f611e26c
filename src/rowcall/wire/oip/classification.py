"""Triton's classification extension: an output as its largest values."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Tensors
from rowcall.tensors.top_k import best_columns

MAX_RANKED = 1 << 20  # classes in one output of a reply


def top_classes(
    outputs: Tensors,
    top: Mapping[str, int],
    classes: Sequence[object] | None,
    has_batch_axis: Callable[[str, int], bool] = lambda name, rank: rank > 0,
) -> Tensors:
    """Each row of the outputs in `top` becomes "value:index" or "value:index:label", largest first.

    An output with no batch axis is ranked as a whole. `has_batch_axis` is given its name and its rank.
    """
    result = dict(outputs)
    for name, count in top.items():
        array = outputs[name]
        if array.dtype.kind not in "iuf":
            raise InvalidInput(f"output {name!r}: expected numbers to classify, got {array.dtype}")
        rows = array.shape[: has_batch_axis(name, array.ndim)]
        table = array.reshape(math.prod(rows), math.prod(array.shape[len(rows) :]))
        check_ranked(name, table, count)
        best = best_columns(table, count)
        form = "{:f}:{}" if array.dtype.kind == "f" else "{}:{}"
        labels = classes if classes is not None and len(classes) == table.shape[1] else None
        pairs = zip(np.take_along_axis(table, best, 1).ravel().tolist(), best.ravel().tolist(), strict=True)
        texts = [form.format(v, i) + ("" if labels is None else f":{_utf8(labels[i])}") for v, i in pairs]
        result[name] = np.array(texts, dtype=object).reshape(*rows, best.shape[1])
    return result


def check_ranked(name: str, table: Array, count: int) -> None:
    if (unranked := np.isnan(table).any(axis=1)).any():
        raise InvalidInput(f"record {unranked.argmax()}: expected scores to rank in {name!r}, got NaN")
    if (ranked := len(table) * min(count, table.shape[1])) > MAX_RANKED:
        raise InvalidInput(
            f"output {name!r}: expected at most {MAX_RANKED:,} classes in a reply, got {ranked:,}: "
            "ask for fewer, or send fewer rows"
        )


def _utf8(label: object) -> str:
    return str(label).encode(errors="replace").decode()
