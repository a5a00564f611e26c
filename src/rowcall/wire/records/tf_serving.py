"""TensorFlow Serving's predict request, which is also KServe's first protocol."""

import base64
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.tensors import Tensors
from rowcall.tensors.methods import method_for
from rowcall.wire import json_text
from rowcall.wire.codec import Body, DecodedRequest, ModelInfo, Reply
from rowcall.wire.records.codec import PREDICTIONS, RECORDS, Envelope, RecordsCodec
from rowcall.wire.records.layouts import from_inputs, from_instances, only_key, with_bytes

_FORMS = {
    "instances": (from_instances, PREDICTIONS),
    "inputs": (from_inputs, Envelope(b'{"outputs":', b"}", bare=True, by_column=True)),
}


class TfServingCodec(RecordsCodec):
    nan, infinity = b"NaN", b"Infinity"

    def read(self, body: Body, model: ModelInfo) -> tuple[str, list[Any], Envelope]:
        document = self.parse_json(body)
        key = only_key(document, _FORMS, ["signature_name"])
        if (name := document.get("signature_name", "")) not in ("", "serving_default"):
            raise InvalidInput(f"signature_name: expected 'serving_default', got {name!r:.40}")
        to_records, envelope = _FORMS[key]
        signature = model.choices[method := method_for(model.choices, document[key])]
        strings = [spec.name for spec in signature.inputs if spec.is_string]
        return method, with_bytes(to_records(document[key], signature), strings, _encoded_text), envelope

    def bytes_to_json(self, name: str, value: bytes) -> object:
        return {"b64": base64.b64encode(value).decode()}


class ExplainCodec(TfServingCodec):
    """KServe's explain request. Its reply has the predictions, and beside them an explanation for each."""

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        own, why = self.explained(model, request, outputs)
        text, _ = TfServingCodec().encode(model, request, own)
        return b'%s,"explanations":%s}' % (text[:-1], json_text.encode(self.to_rows(why, RECORDS))), ()


def _encoded_text(value: Any) -> Any:
    return value.get("b64") if type(value) is dict and len(value) == 1 else None
