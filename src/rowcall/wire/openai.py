"""OpenAI's embeddings request, reply and error."""

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from rowcall.errors import InvalidInput, ModelError, WrongInputs
from rowcall.tensors import Array, Signature, Tensors, listed
from rowcall.tensors.methods import method_that
from rowcall.wire import json_text
from rowcall.wire.codec import PROMPT, SLOW_BYTES, Body, DecodedRequest, JsonCodec, ModelInfo, Reply
from rowcall.wire.oip.json_tensors import check_reply_size

MAX_TEXTS = 2048
_SLOW_TEXT = SLOW_BYTES >> 7  # tokenizing is much slower than parsing
_TOKEN_IDS = re.compile(r"got `(array|int)` - at `\$\.input\[")
# The prompts that an `input_type` looks for, as in sentence-transformers' encode_query and encode_document.
_INPUT_TYPES = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document"), ("document", "passage", "corpus")),
}


class EmbeddingsRequest(msgspec.Struct, forbid_unknown_fields=True):
    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]
    model: str = ""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    truncate: bool | str | None = None
    user: str | None = None  # it changes no answer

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


class EmbeddingsReply(msgspec.Struct):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class ModelEntry(msgspec.Struct):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "rowcall"


class ModelList(msgspec.Struct):
    data: list[ModelEntry]
    models: list[str]  # KServe's first protocol has the same route, and reads this
    object: Literal["list"] = "list"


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
            if _TOKEN_IDS.search(str(error)):
                raise InvalidInput(
                    "expected `input` as texts, got token ids, which are those of OpenAI's tokenizer. "
                    "In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
                ) from None
            raise InvalidInput(f"expected `input` as a text or up to {MAX_TEXTS:,} texts: {error}") from None

    def slow_size(self, body: EmbeddingsRequest, json_size: int | None) -> int:
        size = sum([len(text) + 3 for text in body.texts])  # as JSON, with quotes and commas
        return size if size > _SLOW_TEXT else 0

    def decode(self, body: EmbeddingsRequest, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        if (method := method_that(model.choices, is_embedder)) is None:
            raise WrongInputs("expected a model from one input of texts to an output named 'embedding'")
        signature, traits, texts = model.choices[method], model.method(method).traits, body.texts
        (width,) = [(spec.shape or ())[1] for spec in signature.outputs if spec.name == "embedding"]
        _check_dimensions(body.dimensions, width)
        if body.truncate not in (None, True, "END"):
            raise InvalidInput(
                "truncate: expected true or 'END', since a text is always cut at the model's limit"
            )
        if body.input_type and traits.platform == "remote":
            raise InvalidInput("input_type: rowcall cannot pass it on. Ask the model's own server")
        config, count = _prompt_config(body, traits.prompts or {}), traits.count_tokens
        return DecodedRequest(
            {signature.inputs[0].name: np.array(texts, object)},
            {"embedding": body.encoding_format == "base64"},
            config=config,
            tokens=0 if count is None else count(texts, config) if config else count(texts),
            envelope=body.dimensions,
            method=method,
        )

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        vectors = _shortened(outputs["embedding"], request.envelope)
        check_reply_size(vectors.size)
        if request.wants_binary("embedding"):
            rows: list[Any] = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")]
        elif np.isfinite(vectors).all():
            rows = [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in vectors]  # a list at a time
        else:
            raise ModelError("the embedding is not finite, which JSON cannot say: ask for base64")
        data = [Embedding("embedding", index, row) for index, row in enumerate(rows)]
        usage = Usage(request.tokens, request.tokens)
        return json_text.encode(EmbeddingsReply("list", data, model.name, usage)), ()

    def encode_error(self, status: int, message: str) -> tuple[int, Reply]:
        error = ErrorDetail(message, "invalid_request_error" if status < 500 else "server_error")
        return status, (msgspec.json.encode(OpenAiError(error)), ())


def _prompt_config(body: EmbeddingsRequest, prompts: Mapping[str, str]) -> str:
    """A `prompt_name` must exist. An `input_type` says what the texts are, and a model need not care."""
    if body.prompt_name is not None:
        if body.prompt_name not in prompts:
            raise InvalidInput(
                f"prompt_name: expected one of the model's prompts ({listed(prompts)}), "
                f"got {body.prompt_name[:40]!r}"
            )
        return PROMPT + prompts[body.prompt_name]
    if (kind := body.input_type) is None:
        return ""
    if kind not in prompts and kind not in _INPUT_TYPES:
        raise InvalidInput(
            f"input_type: expected one of {listed({**_INPUT_TYPES, **prompts})}, got {kind[:40]!r}"
        )
    texts = map(prompts.get, (kind, *_INPUT_TYPES.get(kind, ())))
    return PROMPT + next(filter(None, texts), "") if prompts else ""


def _check_dimensions(dimensions: int | None, width: int | None) -> None:
    if dimensions and width is not None and dimensions > width:
        raise InvalidInput(f"dimensions: expected at most the model's {width}, got {dimensions}")


def _shortened(vectors: Array, dimensions: int | None) -> Array:
    """The leading values, scaled to length 1 as OpenAI's are."""
    _check_dimensions(dimensions, vectors.shape[1])
    if dimensions in (None, vectors.shape[1]):
        return vectors
    kept = vectors[:, :dimensions].astype(np.float32)
    return np.asarray(kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12))
