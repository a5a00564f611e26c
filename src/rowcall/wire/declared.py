"""Checks what a request says about its tensors, before their values are decoded."""

import math
from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Signature, TensorSpec, listed
from rowcall.wire.template import TensorHeader

SMALL_BODY = 1024  # bytes; up to here, decoding first costs next to nothing


def check_declared(
    signature: Signature, tensors: Sequence[TensorHeader], max_strings: float = math.inf
) -> None:
    """Raises only for tensors that the signature would refuse whatever their values, or too many strings."""
    specs = {spec.name: spec for spec in signature.inputs}
    names = [name for name, _, _ in tensors]
    if specs.keys() != set(names):
        raise InvalidInput(f"expected the inputs {listed(specs)}, got {listed(names)}")
    strings = 0
    for name, dtype, shape in tensors:
        spec, count = specs[name], math.prod(shape)
        if count and dtype.hasobject and spec.dtype.kind in "biuf":
            raise InvalidInput(f"input {name!r}: expected {spec.dtype.name}, got strings")
        if count and not dtype.hasobject and spec.is_string and not (dtype.kind == "f" and _has_gaps(spec)):
            raise InvalidInput(f"input {name!r}: expected {spec.dtype.name}, got {dtype.name}")
        if 0 < count < 2**62 and not spec.fits(tuple(shape)):
            # An array that takes no memory lets the signature's own rule decide, in its own words.
            TensorSpec(name, bool, spec.shape).check(np.broadcast_to(False, shape))
        strings += count * (dtype.hasobject or spec.is_string)
    check_string_count(strings, max_strings)


def check_string_count(count: int, limit: float) -> None:
    if count > limit:
        raise InvalidInput(
            f"expected at most {limit:,} strings in a compressed body of this size, got {count:,}: "
            "send it uncompressed"
        )


def _has_gaps(spec: TensorSpec) -> bool:
    """Then a column of NaN stands for missing strings."""
    return spec._hints.takes_missing
