"""What a module returns, as named tensors of the types that NumPy has."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rowcall.errors import ModelError

Tensor = Any


def named(result: object) -> dict[str, Tensor]:
    """A dict's keys and a tuple's fields or places are the names, joined by dots where they are nested."""
    pairs = list(_leaves(result, ""))
    if not pairs or len(tensors := dict(pairs)) < len(pairs):
        raise ModelError(f"expected the module to return tensors with distinct names, got {result!r:.200}")
    return tensors


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """What is no tensor, such as None or a decoder's cache, is left out."""
    if isinstance(value, torch.Tensor):
        yield name or "output", value
        return
    items: Mapping[Any, object] = {}
    if isinstance(value, Mapping):
        items = value
    elif dataclasses.is_dataclass(value):
        items = vars(value)
    elif isinstance(value, tuple | list):
        places = [index if name else f"output_{index}" for index in range(len(value))]
        items = dict(zip(getattr(value, "_fields", places), value, strict=True))
    for key, item in items.items():
        yield from _leaves(item, f"{name}.{key}" if name else str(key))


def widened(dtype: Any) -> Any:
    """The type itself, or float32 for the narrow floats that NumPy lacks."""
    known = (torch.float16, torch.float32, torch.float64)
    return torch.float32 if dtype.is_floating_point and dtype not in known else dtype


def numpy_type(dtype: Any) -> np.dtype[Any]:
    return np.dtype(str(widened(dtype)).removeprefix("torch."))


def as_array(value: object) -> Any:
    return value.detach().to("cpu", widened(value.dtype)).numpy() if torch.is_tensor(value) else value  # type: ignore[attr-defined]
