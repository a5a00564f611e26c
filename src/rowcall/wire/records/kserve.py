"""KServe's explain request. Its reply has the predictions, and beside them an explanation for each."""

from rowcall.tensors import Tensors
from rowcall.wire import json_text
from rowcall.wire.codec import DecodedRequest, ModelInfo, Reply
from rowcall.wire.records.codec import RECORDS
from rowcall.wire.records.tf_serving import TfServingCodec


class ExplainCodec(TfServingCodec):
    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        own, why = self.explained(model, request, outputs)
        text, _ = TfServingCodec().encode(model, request, own)
        return b'%s,"explanations":%s}' % (text[:-1], json_text.encode(self.to_rows(why, RECORDS))), ()
