"""Checks what a request says about its tensors, before their values are decoded."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, WrongInputs
from rowcall.tensors import Signature, TensorSpec, listed
from rowcall.tensors.methods import DEFAULT, Signatures, method_named
from rowcall.tensors.spec import names_for

TensorHeader = tuple[str, np.dtype[Any], Sequence[int]]  # a tensor's name, type and shape

SMALL_BODY = 1024  # bytes; up to here, decoding first costs next to nothing


def method_of(signatures: Signatures, tensors: Sequence[Any]) -> str:
    """For the tensors of the Open Inference Protocol, which have a `name` and a `datatype`."""
    if len(signatures) == 1:
        return DEFAULT
    return method_named(signatures, {tensor.name: tensor.datatype == "BYTES" for tensor in tensors})


def check_declared(
    signature: Signature, tensors: Sequence[TensorHeader], max_objects: float = math.inf
) -> None:
    """Raises only for tensors that the signature would refuse whatever their values, or too many strings."""
    names = {name: None for name, _, _ in tensors}
    specs = dict(zip(names_for(signature.inputs, names), signature.inputs, strict=True))
    if specs.keys() != names.keys():
        raise WrongInputs(
            f"expected the inputs {listed(s.name for s in signature.inputs)}, got {listed(names)}"
        )
    strings = 0
    for name, dtype, shape in tensors:
        spec, count = specs[name], math.prod(shape)
        if count and dtype.hasobject and not (spec.is_string or spec.is_json):
            raise InvalidInput(f"input {name!r}: expected {spec.dtype.name}, got strings")
        if count and (spec.is_string or spec.is_json) and not _may_be_strings(dtype, spec):
            raise InvalidInput(f"input {name!r}: expected {spec.type_name}, got {dtype.name}")
        if 0 < count < 2**62 and not spec.fits(tuple(shape)):
            # An array that takes no memory lets the signature's own rule decide, in its own words.
            TensorSpec(name, bool, spec.shape).check(np.broadcast_to(False, shape))
        strings += count * (dtype.hasobject or spec.is_string)
    check_object_count(strings, max_objects, "strings")


def check_object_count(count: int, limit: float, what: str) -> None:
    if count > limit:
        raise InvalidInput(
            f"expected at most {limit:,} {what} in a compressed body of this size, got {count:,}: "
            "send it uncompressed"
        )


def _may_be_strings(dtype: np.dtype[Any], spec: TensorSpec) -> bool:
    """In a table's column, NaN may stand for a missing string, and an integer for a category."""
    hints = spec.column
    return dtype.hasobject or (hints.takes_missing if dtype.kind == "f" else hints.takes_integers)
