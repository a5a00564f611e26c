"""The captured rows as a table. This is the stored format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowcall.data.columns.names import normalized
from rowcall.data.formats.pandas_frames import with_origin
from rowcall.data.output.results import column_of
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, join_rows
from rowcall.wire.json_text import encode

FORMAT = {b"rowcall.capture": b"1"}


class Origin(NamedTuple):
    """What answered."""

    name: str
    version: str
    fingerprint: str | None
    signature: Signature
    method: str


class Captured(NamedTuple):
    """Requests that ran together. `ids` and `rows` have an item for each."""

    origin: Origin
    time: float
    ids: list[str]
    rows: list[int]
    inputs: Tensors
    outputs: Tensors
    kept: Tensors


def to_table(parts: Sequence[Captured]) -> pa.Table:
    """The parts have one origin, the same outputs, and rows of the same shapes. The time comes first."""
    origin, rows = parts[0].origin, [count for part in parts for count in part.rows]
    times = np.repeat([round(1e6 * part.time) for part in parts for _ in part.rows], rows)
    ids = pa.array([each for part in parts for each in part.ids], pa.string())
    inputs, outputs = join_rows([p.inputs for p in parts]), join_rows([p.outputs for p in parts])
    facts = {
        "request_time": pa.array(times, pa.timestamp("us", "UTC")),
        "request_id": ids.take(np.repeat(np.arange(len(rows)), rows)),
        "model_version": pa.repeat(int(origin.version), len(times)),
        "model_fingerprint": pa.repeat(pa.scalar(origin.fingerprint, pa.string()), len(times)),
    }
    answers = {
        f"served_{spec.name}": column_of(spec, outputs[spec.name])
        for spec in origin.signature.outputs
        if spec.name in outputs
    }
    own = {spec.name: _as_served(spec, inputs[spec.name]) for spec in origin.signature.inputs}
    kept = {name: _as_text(values) for name, values in join_rows([p.kept for p in parts]).items()}
    taken, fields = set(map(normalized, own | kept)), []
    for name, column in (facts | answers).items():
        while normalized(name) in taken:  # the caller's fields keep their names
            name += "_2"
        taken.add(normalized(name))
        fields.append(with_origin(pa.field(name, column.type), "capture"))
    fields[len(facts) : len(facts)] = [pa.field(name, column.type) for name, column in own.items()]
    fields += [with_origin(pa.field(name, pa.string()), "capture") for name in kept]
    columns = [*facts.values(), *own.values(), *answers.values(), *kept.values()]
    return pa.table(columns, schema=pa.schema(fields, FORMAT))


def _as_served(spec: TensorSpec, array: Array) -> pa.Array:
    """A model that computes in the rows' own type gives the same answers again only for that type."""
    return column_of(
        TensorSpec(spec.name, array.dtype, spec.shape) if spec.column.keeps_small_types else spec, array
    )


def _as_text(values: Array) -> pa.Array:
    """So that a column has one type in every file, whether callers send 7 or "7"."""
    texts = [v if type(v) is str else None if v is None or v != v else encode(v).decode() for v in values]
    return pa.array(texts, pa.string())
