"""Which of a model's methods some inputs are for. Their names decide, and then whether they are strings."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rowcall.errors import ModelError
from rowcall.tensors.signature import Signature, column_names

DEFAULT = "default"  # the method that a model's own `signature` and `run` are
RAW = "raw"  # the one that takes files or texts, in front of a network of tensors
# The one that adds why. An engine or a job makes it when it is asked for, beside any of the model's own.
EXPLAIN = "rowcall.explain"
PARAMS = "params"  # the one that takes an MLflow model's parameters, as its config

_MAX_DEPTH = 64  # no array has more axes

Signatures = Mapping[str, Signature]  # by the name of the method, the natural one first


def choices_among(signatures: Signatures) -> Signatures:
    """A method that has the inputs of an earlier one is left out: only its name or its route picks it."""
    first: dict[object, str] = {}
    for method, signature in signatures.items():
        first.setdefault(frozenset((spec.name, spec.is_string) for spec in signature.inputs), method)
    if DEFAULT not in first.values():
        raise ModelError(f"a method that has the inputs of {DEFAULT!r} must come after it")
    return {method: signatures[method] for method in first.values()}


def method_named(signatures: Signatures, is_string: Mapping[Any, bool]) -> str:
    """`is_string` has each name that came, or None for values without one. The earlier method wins a tie.

    Inputs that fit no method get the nearest one, whose own check then says what is wrong.
    """

    def fit(method: str) -> tuple[bool, float, bool, bool]:
        specs = signatures[method].inputs
        if not (named := [spec for spec in specs if spec.name in is_string]):
            return False, 0, all(spec.is_string for spec in specs) in is_string.values(), False
        same_kinds = all(spec.is_string == is_string[spec.name] for spec in named)
        # A method that reads all of another's inputs and more must win, or those would be dropped.
        names = {spec.name for spec in named}
        extends = any({spec.name for spec in other.inputs} < names for other in signatures.values())
        return len(named) == len(specs) == len(is_string), len(named) / len(specs), same_kinds, extends

    return max(signatures, key=fit) if len(signatures) > 1 else DEFAULT


def method_for(signatures: Signatures, inputs: Any) -> str:
    """For a dict, records, a data frame or a bare array."""
    if len(signatures) == 1:
        return DEFAULT
    if type(inputs) is np.ndarray and inputs.dtype.kind in "biuf":  # the usual requests, settled quickly
        return next(
            (m for m, each in signatures.items() if not any(s.is_string for s in each.inputs)),
            next(iter(signatures)),
        )
    if type(inputs) is dict:
        named = [m for m, each in signatures.items() if inputs.keys() == {spec.name for spec in each.inputs}]
        if len(named) == 1:
            return named[0]
    if isinstance(inputs, list | tuple) and not inputs:
        return next(iter(signatures))
    if isinstance(inputs, list | tuple) and isinstance(inputs[0], Mapping):
        inputs = inputs[0]
    if not (names := list(inputs) if isinstance(inputs, Mapping) else column_names(inputs)):
        return method_named(signatures, {None: holds_strings(inputs)})
    known = {spec.name for signature in signatures.values() for spec in signature.inputs}
    read = known.intersection(names) or {names[0]}  # a frame may have many other columns
    return method_named(signatures, {name: name in read and holds_strings(inputs[name]) for name in names})


def method_that(signatures: Signatures, suits: Callable[[Signature], bool]) -> str | None:
    """For a route that serves only one kind of signature."""
    return next((method for method, signature in signatures.items() if suits(signature)), None)


def holds_strings(value: Any) -> bool:
    """Judged by the first value of a dict, a list, an array, a column or a data frame."""
    for _ in range(_MAX_DEPTH):
        if isinstance(value, Mapping):
            value = next(iter(value.values()), None)
        elif isinstance(value, list | tuple):
            value = value[0] if value else None
        elif names := column_names(value):
            value = value[names[0]]
        elif hasattr(value, "to_numpy"):  # a column of pandas, Polars or Arrow
            value = np.asarray(value[:1])
        elif not isinstance(value, np.ndarray):
            break
        elif value.dtype.kind == "O" and value.size:
            value = value.flat[0]
        else:
            return value.dtype.kind in "OSUT"
    return isinstance(value, str | bytes | bytearray | memoryview)
