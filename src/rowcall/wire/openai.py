"""OpenAI's embeddings request, reply and error."""

import base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from rowcall.errors import InvalidInput, ModelError
from rowcall.tensors import Signature, Tensors
from rowcall.wire import json_text
from rowcall.wire.codec import SLOW_BYTES, Body, DecodedRequest, JsonCodec, ModelInfo, Reply
from rowcall.wire.oip.json_tensors import check_reply_size
from rowcall.wire.template import TemplateCache

MAX_TEXTS = 2048
_SLOW_TEXT = SLOW_BYTES >> 7  # tokenizing is much slower than parsing


class EmbeddingsRequest(msgspec.Struct):
    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]
    model: str = ""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input


class Embedding(msgspec.Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Usage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(msgspec.Struct, omit_defaults=True):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage | None = None


class ErrorDetail(msgspec.Struct):
    message: str
    type: str


class OpenAiError(msgspec.Struct):
    error: ErrorDetail


def is_embedder(signature: Signature) -> bool:
    takes = [(spec.is_string, spec.shape) for spec in signature.inputs]
    gives = [spec for spec in signature.outputs if spec.name == "embedding" and spec.dtype.kind == "f"]
    return takes == [(True, (None,))] and len(gives) == 1 and len(gives[0].shape or ()) == 2


class EmbeddingsCodec(JsonCodec):
    """The body names the model, so it is parsed first, and `decode` gets an `EmbeddingsRequest`."""

    error_type = OpenAiError

    def parse(self, body: Body, kind: Any) -> Any:
        try:
            return json_text.decode(msgspec.json.Decoder(kind), bytes(body))
        except msgspec.ValidationError as error:
            raise InvalidInput(f"expected `input` as a text or up to {MAX_TEXTS:,} texts: {error}") from None

    def match(self, body: Any, json_size: int | None, model: ModelInfo, templates: TemplateCache) -> None:
        return None

    def slow_size(self, body: EmbeddingsRequest, json_size: int | None) -> int:
        size = sum([len(text) + 3 for text in body.texts])  # as JSON, with quotes and commas
        return size if size > _SLOW_TEXT else 0

    def decode(self, body: EmbeddingsRequest, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        signature, texts = model.signature, body.texts
        if not is_embedder(signature):
            raise InvalidInput("expected a model from one input of texts to an output named 'embedding'")
        (width,) = [(spec.shape or ())[1] for spec in signature.outputs if spec.name == "embedding"]
        if body.dimensions not in (None, width):
            raise InvalidInput(f"dimensions: expected the model's {width}, got {body.dimensions}")
        return DecodedRequest(
            {signature.inputs[0].name: np.array(texts, object)},
            {"embedding": body.encoding_format == "base64"},
            tokens=None if model.count_tokens is None else model.count_tokens(texts),
        )

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        vectors = outputs["embedding"]
        check_reply_size(vectors.size)
        if request.wants_binary("embedding"):
            rows: list[Any] = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")]
        elif np.isfinite(vectors).all():
            rows = [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in vectors]  # a list at a time
        else:
            raise ModelError("the embedding is not finite, which JSON cannot say: ask for base64")
        data = [Embedding("embedding", index, row) for index, row in enumerate(rows)]
        usage = None if request.tokens is None else Usage(request.tokens, request.tokens)
        return json_text.encode(EmbeddingsReply("list", data, model.name, usage)), ()

    def encode_error(self, status: int, message: str) -> tuple[int, Reply]:
        error = ErrorDetail(message, "invalid_request_error" if status < 500 else "server_error")
        return status, (msgspec.json.encode(OpenAiError(error)), ())
