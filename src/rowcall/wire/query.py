"""What every protocol decodes to, and what the server needs of each."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from rowcall.tensors import Signature, Tensors

Reply = tuple[bytes, Sequence[bytes]]  # its JSON, if it has any, and its binary parts
Declared = tuple[str, np.dtype[Any], Sequence[int]]  # a tensor's name, type and shape

SLOW_BYTES = 1 << 18  # converting values one by one takes milliseconds from this size up
MOST_LAYOUTS = 256


class Query(msgspec.Struct, gc=False):
    """A decoded request."""

    inputs: Tensors
    outputs: dict[str, bool] | None = None  # whether each that is asked for goes back as binary
    binary: bool = False  # the same, where none is named
    id: str | None = None
    timeout: float | None = None
    top: dict[str, int] | None = None  # the outputs that go back as their best classes, and how many
    config: str = ""

    def wants_binary(self, output: str) -> bool:
        return self.binary if self.outputs is None else self.outputs[output]


class Layout:
    """All that a small request of plain numbers says, but for its values and its id.

    Most of the cost of a one-row request is making arrays of it. Requests that share a layout are checked
    once, and get one set of arrays.
    """

    def __init__(self, tensors: Sequence[Declared], query: Query) -> None:
        """Raises `ValueError` unless the tensors are small, of numbers, and have the same rows."""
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
        self._dtype, self._shape = tensors[0][1], (-1, *tensors[0][2][1:])
        self.sizes = [dtype.itemsize * math.prod(shape) for _, dtype, shape in tensors]
        self.size, self.query = sum(self.sizes), query

    def tensors(self, values: Sequence[bytes]) -> Tensors:
        """The rows of several requests, in order."""
        data = b"".join(values)
        if len(self._names) == 1:
            return {self._names[0]: np.frombuffer(data, self._dtype).reshape(self._shape)}
        records = np.frombuffer(data, self._record)
        fields = (records[str(index)].copy() for index in range(len(self._names)))
        return {name: f.reshape(-1, *f.shape[2:]) for name, f in zip(self._names, fields, strict=True)}

    def replies(
        self, model: str, version: str, ids: Sequence[str | None], outputs: Tensors
    ) -> list[Reply] | None:
        """What the codec would encode for each request's share of the outputs, if there is a quicker way."""
        return None


Plain = tuple[Layout, bytes, str | None]  # with the bytes of the request's values, and its id


class Codec(Protocol):
    """`body` is whatever the transport received. `json_size` is HTTP's Inference-Header-Content-Length."""

    def plain(self, body: Any, json_size: int | None, signature: Signature) -> Plain | None:
        """None for a request that is unusual or wrong in any way: `decode` alone reports errors."""

    def slow_size(self, body: Any, json_size: int | None) -> int:
        """The size of a body that is too slow to decode on an event loop, and 0 for any other."""

    def decode(self, body: Any, json_size: int | None, signature: Signature) -> Query: ...

    def encode(self, model: str, version: str, query: Query, outputs: Tensors) -> Reply: ...


def shares(data: bytes, count: int) -> list[bytes]:
    size = len(data) // count
    return [data[start : start + size] for start in range(0, len(data), size)]
