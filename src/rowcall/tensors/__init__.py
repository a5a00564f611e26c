"""Signatures, the input check, and taking and joining rows."""

from rowcall.tensors.casting import cast
from rowcall.tensors.rows import (
    Rows,
    join_rows,
    loose_row_count,
    misaligned,
    row_count,
    row_shapes,
    size_in_bytes,
    take_rows,
)
from rowcall.tensors.signature import Signature, listed
from rowcall.tensors.spec import Array, Tensors, TensorSpec, shape_text

__all__ = [
    "Array",
    "Rows",
    "Signature",
    "TensorSpec",
    "Tensors",
    "cast",
    "join_rows",
    "listed",
    "loose_row_count",
    "misaligned",
    "row_count",
    "row_shapes",
    "shape_text",
    "size_in_bytes",
    "take_rows",
]
