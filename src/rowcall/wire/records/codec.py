"""Records in, records out. The other protocols of this package differ only in what is around the records.

Only `read` and the envelope deal with one request, so the records of many small ones become columns at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Signature, Tensors, listed, misaligned, take_rows
from rowcall.tensors.explanations import boolean_fields
from rowcall.tensors.json_values import object_array
from rowcall.tensors.methods import DEFAULT, method_for
from rowcall.tensors.spec import names_for
from rowcall.tensors.top_k import TopK
from rowcall.wire import json_text
from rowcall.wire.codec import SLOW_BYTES, Body, DecodedRequest, JsonCodec, ModelInfo, Reply
from rowcall.wire.declared import SMALL_BODY, check_object_count
from rowcall.wire.oip.classification import check_ranked
from rowcall.wire.oip.json_tensors import check_reply_size
from rowcall.wire.template import Match, RequestTemplate, TemplateCache

MAX_VALUES = 1 << 22  # in a request; each becomes a Python object
_MAX_JOINED_BYTES, _MAX_JOINED_RECORDS = 1 << 14, 64  # in a request that takes the fast path
_SLICE_VALUES = 1 << 14  # a large reply is encoded in slices, so that other threads get the GIL in between


@dataclass(frozen=True, eq=False)
class Envelope:
    """What is around the rows of a reply."""

    before: bytes = b"["
    after: bytes = b"]"
    bare: bool = False  # a model's only output goes without its name
    by_column: bool = False  # one list for each output, and not one record for each row


ONE_RECORD, RECORDS = Envelope(b"", b""), Envelope()
PREDICTIONS = Envelope(b'{"predictions":[', b"]}", bare=True)


class RecordsCodec(JsonCodec):
    # JSON has no word for these. Most parsers read a number that is too large as an infinity.
    nan, infinity = b"null", b"1e999"

    def __init__(self, top_k: int | None = None, explain: bool = False, reasons: int | None = None) -> None:
        self.top_k, self._asked, self.explains = top_k, (explain, reasons), bool(explain or reasons)

    def match(
        self, body: Body, json_size: int | None, model: ModelInfo, templates: TemplateCache
    ) -> Match | None:
        if self.explains or len(body) > _MAX_JOINED_BYTES or self.slow_size(body, json_size):
            return None
        method, records, envelope = self.read(body, model)
        if method != DEFAULT:
            return None
        key: Any = "records", type(self), self.top_k, envelope, len(records)
        if model.keep:
            key += tuple(_present(model.keep, records))
        if (template := templates.get(key)) is None:
            if envelope.by_column or not 0 < len(records) <= _MAX_JOINED_RECORDS:
                return None
            template = templates.add(key, _Template(self, len(records), envelope))
        return template, records, None

    def slow_size(self, body: Body, json_size: int | None) -> int:
        return len(body) if len(body) > SLOW_BYTES >> 2 else 0

    def decode(self, body: Body, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        method, records, envelope = self.read(body, model)
        signature = model.method(method).signature
        if self.top_k:
            TopK(self.top_k, signature.outputs)  # refused before the model runs
        kept = _take_kept(records, model.keep, signature)
        inputs = to_tensors(records, signature)
        return DecodedRequest(
            inputs,
            records=len(records),
            envelope=envelope,
            method=method,
            booleans=boolean_fields(records) if self.explains else (),
            is_reduced=bool(self.top_k),
            kept=kept,
        )

    def read(self, body: Body, model: ModelInfo) -> tuple[str, list[Any], Envelope]:
        """The method that the request is for, its records, and the envelope of its reply."""
        document = self.parse_json(body)
        method = method_for(model.choices, document)
        return (method, document, RECORDS) if type(document) is list else (method, [document], ONE_RECORD)

    def parse_json(self, body: Body) -> Any:
        text = bytes(body)
        if len(text) > SMALL_BODY:
            marks = json_text.punctuation(text)
            self.check_count(len(marks) - marks.count(b"]") - marks.count(b"}"))
        return json_text.decode_any(text)

    def check_count(self, values: int) -> None:
        check_object_count(values, self.max_objects, "values")
        if values > MAX_VALUES:
            raise InvalidInput(f"expected at most {MAX_VALUES:,} values, got {values:,}: send fewer records")

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        count, envelope = request.records, request.envelope
        if not envelope.by_column and (model.row_axis.gives_whole or misaligned(outputs, count)):
            if count != 1:
                raise InvalidInput(
                    f"expected one record, got {count:,}: this model's outputs are not row for row"
                )
            outputs = {name: array[None] for name, array in outputs.items()}
        outputs, why = self.explained(model, request, outputs) if self.explains else (outputs, {})
        if self.top_k:
            outputs = _with_top_k(outputs, model, self.top_k)
        outputs = outputs | why if why else outputs
        outputs = request.kept | outputs if request.kept else outputs
        values = sum([array.size for array in outputs.values()])
        check_reply_size(values)
        if envelope.by_column:
            columns = {name: self._values(name, array) for name, array in outputs.items()}
            text = json_text.encode(columns.popitem()[1] if envelope.bare and len(columns) == 1 else columns)
            return envelope.before + text + envelope.after, ()
        step = max(1, count * _SLICE_VALUES // max(1, values))
        starts = range(0, count, step)
        slices = [outputs] if step >= count else [take_rows(outputs, slice(i, i + step)) for i in starts]
        texts = [json_text.encode(self.to_rows(part, envelope))[1:-1] for part in slices]
        return b"".join([envelope.before, b",".join(texts), envelope.after]), ()

    def explained(
        self, model: ModelInfo, request: DecodedRequest, outputs: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The model's own outputs, and the fields of the explanation."""
        assert model.explanations
        own, why = model.explanations.as_records(request.inputs, outputs, *self._asked, request.booleans)
        if taken := why.keys() & set(model.keep):
            raise InvalidInput(f"the explanation would replace the kept field {listed(taken)}")
        return own, why

    def to_rows(self, outputs: Tensors, envelope: Envelope) -> list[Any]:
        columns = [self._values(name, array) for name, array in outputs.items()]
        if envelope.bare and len(columns) == 1:
            return columns[0]
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]

    def bytes_to_json(self, name: str, value: bytes) -> object:
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise InvalidInput(f"output {name!r} is not UTF-8, so ask for it as a binary tensor") from None

    def _values(self, name: str, array: Array) -> list[Any]:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            array = _each(self._number, array)
        elif array.dtype.hasobject and isinstance(
            next((v for v in array.flat if v is not None), None), bytes
        ):
            array = _each(lambda value: None if value is None else self.bytes_to_json(name, value), array)
        values: list[Any] = array.tolist()
        return values

    def _number(self, value: float) -> object:
        if math.isfinite(value):
            return value
        return msgspec.Raw(self.nan if math.isnan(value) else b"-" * (value < 0) + self.infinity)


class _Template(RequestTemplate):
    """A request's values are its records."""

    def __init__(self, codec: RecordsCodec, rows: int, envelope: Envelope) -> None:
        self._codec, self.rows = codec, rows
        self.request = DecodedRequest({}, records=rows, envelope=envelope)

    def take_kept(self, values: Sequence[list[Any]], model: ModelInfo) -> Tensors:
        return _take_kept(list(chain.from_iterable(values)), model.keep, model.signature)

    def join(self, values: Sequence[list[Any]], signature: Signature) -> Tensors:
        if self._codec.top_k:
            TopK(self._codec.top_k, signature.outputs)
        return to_tensors(list(chain.from_iterable(values)), signature)

    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        if model.row_axis.gives_whole:
            return None
        codec, envelope, step = self._codec, self.request.envelope, self.rows
        rows = codec.to_rows(_with_top_k(outputs, model, codec.top_k) if codec.top_k else outputs, envelope)
        before, after, encode = envelope.before, envelope.after, json_text.encode_utf8
        return [(before + encode(rows[i : i + step])[1:-1] + after, ()) for i in range(0, len(rows), step)]


def to_tensors(records: Sequence[Any], signature: Signature) -> Tensors:
    if not signature.takes_whole:
        return signature._from_records(records)
    if len(records) != 1 or type(records[0]) is not dict:
        raise InvalidInput(f"expected one record that holds all of {listed(map(str, signature.inputs))}")
    return signature.check(records[0])


def _present(names: Sequence[str], records: Sequence[Any]) -> list[str]:
    return [name for name in names if any(type(record) is dict and name in record for record in records)]


def _take_kept(records: Sequence[Any], keep: Sequence[str], signature: Signature) -> Tensors:
    """Moves each field of `keep` out of the records, with None where one lacks it. An input is copied."""
    kept = {}
    for name in _present(keep, records):
        take: Any = dict.get if name in names_for(signature.inputs, [name]) else dict.pop
        kept[name] = object_array(
            [take(each, name, None) if type(each) is dict else None for each in records]
        )
    return kept


def _each(convert: Callable[[Any], object], array: Array) -> Array:
    return np.fromiter(map(convert, array.ravel().tolist()), object, array.size).reshape(array.shape)


def _with_top_k(outputs: Tensors, model: ModelInfo, k: int) -> Tensors:
    classes = None if model.classes is None else np.fromiter(model.classes, object)
    top = TopK(k, model.signature.outputs, classes)
    if not len(outputs[name := top.scores.name]):
        return {other: array for other, array in outputs.items() if other != name}
    check_ranked(name, top.table(outputs), k)
    return top.apply(outputs)
