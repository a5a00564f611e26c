"""Request templates, which let the server decode and encode many small requests at once."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from rowcall.tensors import Tensors
from rowcall.wire.codec import DecodedRequest, ModelInfo, Reply

TensorHeader = tuple[str, np.dtype[Any], Sequence[int]]  # a tensor's name, type and shape

MAX_TEMPLATE_BYTES = 4096  # of a request without its values
_MAX_ENTRIES = 512


class RequestTemplate:
    """Everything in a small numeric request except its values and its id.

    Most of the cost of a one-row request is making its arrays. Requests with the same template are checked
    once, and share one set of arrays.
    """

    def __init__(self, tensors: Sequence[TensorHeader], request: DecodedRequest) -> None:
        """Raises `ValueError` unless the tensors are small and numeric, and have the same number of rows."""
        (self.rows,) = {shape[0] if shape else 0 for _, _, shape in tensors}
        self._names = [name for name, _, _ in tensors]
        for _, dtype, shape in tensors:
            if (
                dtype.kind not in "iuf"
                or not 0 < len(shape) <= 8
                or min(shape) < 1
                or math.prod(shape) > 1 << 16
            ):
                raise ValueError
        if len(set(self._names)) < len(tensors):
            raise ValueError
        self._record = np.dtype(
            [(str(n), dtype, tuple(shape)) for n, (_, dtype, shape) in enumerate(tensors)]
        )
        self._dtype, self._row_shape = tensors[0][1], tuple(tensors[0][2][1:])
        self.sizes = [dtype.itemsize * math.prod(shape) for _, dtype, shape in tensors]  # in bytes
        self.size = sum(self.sizes)
        self.request = request  # with no inputs and no id

    def join(self, values: Sequence[bytes]) -> Tensors:
        """The inputs of several requests as one batch, in order."""
        data = b"".join(values)
        if len(self._names) == 1:
            return {
                self._names[0]: np.ndarray((len(values) * self.rows, *self._row_shape), self._dtype, data)
            }
        records = np.frombuffer(data, self._record)
        fields = (records[str(index)].copy() for index in range(len(self._names)))
        return {name: f.reshape(-1, *f.shape[2:]) for name, f in zip(self._names, fields, strict=True)}

    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        """Each request's reply, as the codec would encode it. None if the codec must encode them itself."""
        return None


Match = tuple[RequestTemplate, bytes, str | None]  # a request's template, the bytes of its values, and its id

T = TypeVar("T", bound=RequestTemplate)


class TemplateCache(dict[Hashable, Any]):
    """The templates of recent requests, in every protocol.

    A key starts with a word for its kind, so that one kind of key never finds the template of another.
    Plain bytes, which are the quickest to look up, are kept for the Open Inference Protocol over HTTP.
    """

    def add(self, key: Hashable, template: T) -> T:
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self[key] = template
        return template


def split_evenly(data: bytes, count: int) -> list[bytes]:
    if count == 1:
        return [data]
    size = len(data) // count
    return [data[start : start + size] for start in range(0, len(data), size)]
