"""OpenAI's embeddings API."""

from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, infer_by_hub_name
from rowcall.wire.openai import (
    EmbeddingsCodec,
    EmbeddingsReply,
    EmbeddingsRequest,
    ModelEntry,
    ModelList,
    is_embedder,
)

_CODEC = EmbeddingsCodec()


def _embed(server: ServerContext, exchange: Exchange, request: EmbeddingsRequest) -> None:
    """An unknown model name is an error, because the vectors of any other model would be wrong."""
    infer_by_hub_name(server, exchange, request, request.model, is_embedder)


def _models(server: ServerContext, *_: object) -> ModelList:
    names = list(server.repository.defaults)
    return ModelList(list(map(ModelEntry, names)), names)


ROUTES = [
    Route("GET", "/v1/models", _models, "The served models", ModelList, codec=_CODEC),
    Route("POST", "/v1/embeddings", _embed, "Embed texts", EmbeddingsReply, EmbeddingsRequest, _CODEC),
]
