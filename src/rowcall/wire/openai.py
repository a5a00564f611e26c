"""OpenAI's embeddings request and reply."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from rowcall.errors import InvalidInput, ModelError
from rowcall.tensors import Signature, Tensors
from rowcall.wire import json_text
from rowcall.wire.query import SLOW_BYTES, Query, Reply

MOST_TEXTS = 2048


class Asked(msgspec.Struct):
    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=MOST_TEXTS)]
    model: str = ""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


_DECODER = msgspec.json.Decoder(Asked)


def asked_in(body: Any) -> Asked:
    try:
        return json_text.decode(_DECODER, bytes(body))
    except msgspec.ValidationError as error:
        raise InvalidInput(f"expected `input` as a text or up to {MOST_TEXTS:,} texts: {error}") from None


def embeds(signature: Signature) -> bool:
    takes = [(spec.is_string, spec.shape) for spec in signature.inputs]
    gives = [spec for spec in signature.outputs if spec.name == "embedding" and spec.dtype.kind == "f"]
    return takes == [(True, (None,))] and len(gives) == 1 and len(gives[0].shape or ()) == 2


class EmbeddingsCodec:
    """For one request, which had to be read before its model was known."""

    def __init__(self, asked: Asked, count_tokens: Callable[[list[str]], int] | None) -> None:
        self._asked, self._count_tokens = asked, count_tokens
        self._texts = [asked.input] if isinstance(asked.input, str) else asked.input
        self._usage: dict[str, object] = {}

    def plain(self, body: Any, json_size: int | None, signature: Signature) -> None:
        return None

    def slow_size(self, body: Any, json_size: int | None) -> int:
        return len(body) if len(body) > SLOW_BYTES >> 6 else 0  # tokenizing is slower than parsing

    def decode(self, body: Any, json_size: int | None, signature: Signature) -> Query:
        if not embeds(signature):
            raise InvalidInput("expected a model from one input of texts to an output named 'embedding'")
        (width,) = [(spec.shape or ())[1] for spec in signature.outputs if spec.name == "embedding"]
        if self._asked.dimensions not in (None, width):
            raise InvalidInput(f"dimensions: expected the model's {width}, got {self._asked.dimensions}")
        if self._count_tokens is not None:
            tokens = self._count_tokens(self._texts)
            self._usage = {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        binary = self._asked.encoding_format == "base64"
        return Query({signature.inputs[0].name: np.array(self._texts, object)}, {"embedding": binary})

    def encode(self, model: str, version: str, query: Query, outputs: Tensors) -> Reply:
        vectors = outputs["embedding"]
        if query.wants_binary("embedding"):
            rows = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")]
        elif np.isfinite(vectors).all():
            rows = vectors.tolist()
        else:
            raise ModelError("the embedding is not finite, which JSON cannot say: ask for base64")
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return msgspec.json.encode({"object": "list", "data": data, "model": model, **self._usage}), ()
