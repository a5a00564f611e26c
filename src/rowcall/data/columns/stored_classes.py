"""The class names that `predict` stores with a classifier's outputs, and that `column://` reads."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

#: In a field's metadata, the key of a JSON list. In a pandas frame's `attrs`, of such lists by column.
CLASSES_KEY = "rowcall.classes"


def with_classes(field: pa.Field, stored: object) -> pa.Field:
    if not isinstance(stored, str):
        return field
    return field.with_metadata((field.metadata or {}) | {CLASSES_KEY: stored})


def stored_by_column(schema: pa.Schema) -> Mapping[str, str]:
    found = ((field.name, (field.metadata or {}).get(CLASSES_KEY.encode())) for field in schema)
    return {name: stored.decode(errors="replace") for name, stored in found if stored}


def shared_classes(schema: pa.Schema, columns: tuple[str, ...]) -> list[Any] | None:
    """The classes, if the same ones are stored with all of these columns."""
    stored = set(map(stored_by_column(schema).get, columns))
    with suppress(ValueError, RecursionError):
        if len(stored) == 1 and isinstance(classes := json.loads(stored.pop() or ""), list):
            return classes
    return None
