"""OpenAI's embeddings API."""

from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, Schema
from rowcall.wire.openai import EmbeddingsCodec, EmbeddingsReply, EmbeddingsRequest, is_embedder


def _embed(server: ServerContext, exchange: Exchange, request: EmbeddingsRequest) -> None:
    """An unknown model name is an error, because the vectors of any other model would be wrong."""
    server.router.find_by_hub_name(request.model, is_embedder).infer(exchange, request)


ROUTES = [
    Route(
        "POST",
        "/v1/embeddings",
        EmbeddingsCodec(),
        Schema("Embed texts", EmbeddingsRequest, EmbeddingsReply),
        _embed,
    ),
]
