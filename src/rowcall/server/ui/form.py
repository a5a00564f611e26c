"""The fields of the form with which the page tries a request."""

from typing import Any

import numpy as np

from rowcall.models.description import Method
from rowcall.server import metadata
from rowcall.server.ui.sample_request import example_of, plain_values
from rowcall.tensors import TensorSpec
from rowcall.wire import json_text
from rowcall.wire.records.files import takes_a_file

_MAX_VALUES = 1024  # in a sample. The page makes a larger one itself, from its shape
_MAX_CHOICES = 200
_MEDIA = ("image", "audio")
_KINDS = {"U": "text", "S": "text", "b": "bool", "i": "number", "u": "number", "f": "number"}


def form_of(method: Method) -> dict[str, Any]:
    return {
        "fields": [_field(method, spec) for spec in method.signature.inputs],
        "classes": metadata.classes(method),
        "is_tabular": method.traits.is_tabular,  # only a request tells whether it can be explained
    }


def _field(method: Method, spec: TensorSpec) -> dict[str, Any]:
    """`sample` is what the field holds at first: text as it is, and any other value as JSON."""
    hints, whole = spec.column, method.signature.takes_whole
    field = {"name": spec.name, "type": spec.type_name, "optional": hints.takes_missing, "sample": ""}
    if takes_a_file(method.signature):
        return field | {"kind": "file", "type": "file", "accept": f"{spec.name}/*" * (spec.name in _MEDIA)}
    rows = example_of(method, spec)
    rows = rows[None] if whole else rows[:1]
    shape = rows.shape[1:]
    if rows.size > _MAX_VALUES:
        blank = "" if spec.is_string else False if spec.dtype.kind == "b" else 0
        return field | {"kind": "json", "shape": shape, "blank": blank}
    if spec.dtype.kind == "S":
        rows = np.frompyfunc(lambda value: value.decode(errors="replace"), 1, 1)(rows)
    value = plain_values(rows)[0]
    # A record may give a row of one value without its brackets.
    if not whole and spec.shape is not None and spec.shape[1:] == (1,):
        value, shape = value[0], ()
    kind = "json" if shape or spec.is_json else _KINDS[spec.dtype.kind]
    text = (value or "") if kind == "text" else json_text.encode(value).decode()
    return field | {
        "kind": kind,
        "shape": shape,
        "sample": "" if text == "null" and kind == "number" else text,
        "choices": (choices := sorted(filter(None, hints.known_strings))[:_MAX_CHOICES]),
        "document": kind == "text" and not (choices or hints.is_category or hints.time),
    }
