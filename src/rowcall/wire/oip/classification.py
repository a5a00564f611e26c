"""Triton's classification extension: an output as its largest values."""

from collections.abc import Mapping, Sequence

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Tensors


def top_classes(outputs: Tensors, top: Mapping[str, int], classes: Sequence[object] | None) -> Tensors:
    """Each row of the outputs in `top` becomes "value:index" or "value:index:label", largest first."""
    result = dict(outputs)
    for name, count in top.items():
        array = outputs[name]
        if array.dtype.kind not in "iuf" or not array.ndim:
            raise InvalidInput(f"output {name!r}: expected rows of numbers to classify, got {array.dtype}")
        table = array.reshape(len(array), int(np.prod(array.shape[1:])))
        # Ties keep their order, NaN comes last, and no integer is negated.
        best = np.argsort(-table if array.dtype.kind == "f" else ~table, axis=1, kind="stable")[:, :count]
        form = "{:f}:{}" if array.dtype.kind == "f" else "{}:{}"
        labels = classes if classes is not None and len(classes) == table.shape[1] else None
        pairs = zip(np.take_along_axis(table, best, 1).ravel().tolist(), best.ravel().tolist(), strict=True)
        texts = [form.format(v, i) + ("" if labels is None else f":{labels[i]}") for v, i in pairs]
        result[name] = np.array(texts, dtype=object).reshape(best.shape)
    return result
