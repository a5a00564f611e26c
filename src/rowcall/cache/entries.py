"""Tensors to keys and entries, and entries back to tensors, a whole column at a time.

A *unit* is what one key stands for: a row, or all of a coupled model's request. Both have the same form,
since a row is a request of one row. The stored format rests on this file: see the package's docstring.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np

from rowcall.tensors import Array, Signature, Tensors, TensorSpec, loose_row_count
from rowcall.tensors.spec import from_json_text, small_types, to_json_text

Entry = tuple[Any, ...]  # the packed shapes of a unit's outputs, then each output's values

_LONGEST_KEY = 72  # a unit that fits is its own key, which saves the digest


def _plain_string(value: object) -> str | bytes:
    """msgspec refuses a subclass, such as the NumPy strings that may be an estimator's classes."""
    if not isinstance(value, str | bytes):
        raise TypeError(f"expected a string, got a {type(value).__name__}")
    return value.encode().decode() if isinstance(value, str) else bytes(value)


pack = msgspec.msgpack.Encoder(enc_hook=_plain_string).encode
unpack = msgspec.msgpack.Decoder().decode


def model_id(signature: Signature, *identity: str | None) -> bytes:
    tensors = [
        [(spec.name, spec.type_name) for spec in side] for side in (signature.inputs, signature.outputs)
    ]
    return hashlib.sha256(pack([identity, tensors])).digest()[:16]


def keys_of(
    model: bytes, inputs: Tensors, rows: int | None, config: str = "", specs: Sequence[TensorSpec] = ()
) -> list[bytes]:
    """A key for each of `rows` rows, or one for the whole if that is None. Every field is delimited."""
    # Format 1 keys a missing string as "" where the two mean the same, and as nil elsewhere.
    same = {spec.name for spec in specs if spec.dtype.kind == "U" and spec.column.empty_is_missing}
    arrays = [_none_as_empty(np.asarray(a)) if name in same else np.asarray(a) for name, a in inputs.items()]
    config += small_types(inputs, [spec.name for spec in specs if spec.column.keeps_small_types])
    if config:  # format 1 keys it as a last input, with a copy for each row
        arrays.append(np.full(loose_row_count(inputs), np.array(config, object)))
    keys = list(map(pack, _units(arrays, rows, model)))
    if max(map(len, keys)) <= _LONGEST_KEY:
        return keys
    digested, sha256 = pack((model, None, bytes(32)))[:-32], hashlib.sha256
    return [key if len(key) <= _LONGEST_KEY else digested + sha256(key).digest() for key in keys]


def entries_of(outputs: Tensors, rows: int | None, specs: Sequence[TensorSpec] = ()) -> list[Entry]:
    """An output that `specs` gives the type `json` is stored as its text."""
    return list(_units(list(to_json_text(outputs, specs).values()), rows))


def assemble(entries: Sequence[Entry], specs: Sequence[TensorSpec], names: Sequence[str]) -> Tensors | None:
    """New arrays of the named outputs, or None if the entries' shapes differ."""
    shapes, *columns = zip(*entries, strict=True)
    count = len(entries)
    if shapes.count(shapes[0]) != count:
        return None
    outputs = {}
    for spec, shape, column in zip(specs, unpack(shapes[0]), columns, strict=True):
        if spec.name not in names:
            continue
        if spec.is_string or spec.is_json:
            size = math.prod(shape)
            flat = np.fromiter(column if size == 1 else chain.from_iterable(column), object, count * size)
        else:
            flat = np.frombuffer(bytearray().join(column), spec.dtype)
        outputs[spec.name] = flat.reshape(shape if count == 1 else (count, *shape[1:]))
    return from_json_text({name: outputs[name] for name in names}, specs)


def _none_as_empty(strings: Array) -> Array:
    return np.where(strings.astype(bool), strings, "") if None in strings.ravel().tolist() else strings


def _units(arrays: list[Array], rows: int | None, *before: bytes) -> Iterator[Entry]:
    count = rows or 1
    shapes = pack([array.shape if rows is None else (1, *array.shape[1:]) for array in arrays])
    fields = (repeat(field, count) for field in (*before, shapes))
    return zip(*fields, *(_column(array, count) for array in arrays), strict=True)


def _column(array: Array, count: int) -> list[Any]:
    """Each unit's values: the bytes of its numbers, its one string, or a tuple of its strings."""
    size = array.size // count
    column: list[Any]
    if array.dtype.hasobject:
        column = (
            array.ravel().tolist() if size == 1 else list(map(tuple, array.reshape(count, size).tolist()))
        )
    elif count == 1 or not size:
        column = [array.tobytes()] * count
    else:
        column = array.ravel().view(f"V{size * array.itemsize}").tolist()
    return column
