"""The rerank request and reply, in Cohere's form and in that of Text Embeddings Inference (TEI)."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from rowcall.errors import InvalidInput, ModelError, WrongInputs
from rowcall.tensors import Signature, Tensors
from rowcall.tensors.methods import method_that
from rowcall.tensors.top_k import best_columns
from rowcall.wire import json_text
from rowcall.wire.codec import LOGITS, SLOW_BYTES, UNCUT, Body, DecodedRequest, JsonCodec, ModelInfo, Reply
from rowcall.wire.openai import MAX_TEXTS

_MAX_QUERY = 1 << 15  # characters. Each document's row holds the query

_Count = Annotated[int, msgspec.Meta(ge=1, lt=10**9)]
_AT_MOST = msgspec.Meta(max_length=MAX_TEXTS)


class Document(msgspec.Struct):
    text: str


class RerankRequest(msgspec.Struct, forbid_unknown_fields=True):
    query: Annotated[str, msgspec.Meta(max_length=_MAX_QUERY)]
    documents: Annotated[list[str | Document], _AT_MOST] | None = None
    model: str | None = None
    top_n: _Count | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: _Count | None = None
    raw_scores: bool = False
    truncate: bool | None = None
    priority: int | None = None  # this and `user` change no answer
    user: str | None = None
    # Any other value of these would change the answer, so it is refused and not ignored.
    rank_fields: list[Literal["text"]] | None = None
    max_chunks_per_doc: Literal[1] | None = None
    relevant_spans: None = None

    @property
    def passages(self) -> list[str]:
        if self.documents is None:
            raise InvalidInput("expected `documents`")
        return [each if isinstance(each, str) else each.text for each in self.documents]


class EitherRerankRequest(RerankRequest):
    """With `texts` in the place of `documents`, it is in the form of Text Embeddings Inference."""

    texts: Annotated[list[str], _AT_MOST] | None = None
    return_text: bool = False
    truncation_direction: Literal["right", "Right"] = "right"

    @property
    def passages(self) -> list[str]:
        if (self.texts is None) == (self.documents is None):
            raise InvalidInput("expected either `texts` or `documents`")
        return super().passages if self.texts is None else self.texts


class RerankResult(msgspec.Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class RerankReply(msgspec.Struct):
    model: str
    results: list[RerankResult]


class Rank(msgspec.Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


class RerankError(msgspec.Struct):
    """Cohere's clients read `message`, and those of Text Embeddings Inference read `error`."""

    message: str
    error: str


def is_reranker(signature: Signature) -> bool:
    takes = {spec.name: (spec.is_string, spec.shape) for spec in signature.inputs}
    gives = [spec.shape for spec in signature.outputs if spec.name == "score" and spec.dtype.kind == "f"]
    return takes == dict.fromkeys(("query", "document"), (True, (None,))) and gives == [(None,)]


class RerankCodec(JsonCodec):
    """The body names the model, so it is parsed first, and `decode` gets a `RerankRequest`."""

    error_type = RerankError

    def parse(self, body: Body, kind: Any) -> Any:
        try:
            return json_text.decode(msgspec.json.Decoder(kind), bytes(body))
        except msgspec.ValidationError as error:
            raise InvalidInput(f"expected a `query` and up to {MAX_TEXTS:,} `documents`: {error}") from None

    def slow_size(self, body: RerankRequest, json_size: int | None) -> int:
        size = sum([len(body.query) + len(text) for text in body.passages])
        return size if size > SLOW_BYTES else 0

    def decode(self, body: RerankRequest, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        if (method := method_that(model.choices, is_reranker)) is None:
            raise WrongInputs("expected a model from the texts 'query' and 'document' to a 'score'")
        passages, traits = body.passages, model.method(method).traits
        most = body.max_tokens_per_doc
        if most and not traits.gives_logits and any(len(text.encode()) > most for text in passages):
            raise InvalidInput(
                "max_tokens_per_doc: rowcall cannot count this model's tokens. Cut the documents yourself"
            )
        if body.truncate is False and not traits.gives_logits:
            raise InvalidInput("truncate: rowcall cannot keep this model from cutting a text. Leave it out")
        return DecodedRequest(
            {"query": np.array([body.query] * len(passages), object), "document": np.array(passages, object)},
            {"score": False},
            config=f"{LOGITS}{most or ''}{UNCUT * (body.truncate is False)}" if traits.gives_logits else "",
            envelope=body,
            method=method,
        )

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        body, passages, scores = request.envelope, request.inputs["document"], outputs["score"].astype(float)
        if scores.shape != passages.shape or not np.isfinite(scores).all():
            raise ModelError("expected a finite score for each document")
        order = best_columns(scores[None], body.top_n)[0].tolist()
        if request.config and not body.raw_scores:  # both APIs promise scores from 0 to 1
            scores = np.exp(-np.logaddexp(0, -scores))
        if body.documents is None:
            ranks = [Rank(n, float(scores[n]), passages[n] if body.return_text else None) for n in order]
            return json_text.encode(ranks), ()
        results = [
            RerankResult(n, float(scores[n]), Document(passages[n]) if body.return_documents else None)
            for n in order
        ]
        return json_text.encode(RerankReply(model.name, results)), ()

    def encode_error(self, status: int, message: str) -> tuple[int, Reply]:
        return status, (json_text.encode(RerankError(message, message)), ())
