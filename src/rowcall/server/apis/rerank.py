"""The rerank APIs of Cohere and of Text Embeddings Inference."""

from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, Schema, infer_by_hub_name
from rowcall.wire.rerank import (
    EitherRerankRequest,
    Rank,
    RerankCodec,
    RerankReply,
    RerankRequest,
    is_reranker,
)

_CODEC, _SUMMARY = RerankCodec(), "Sort documents by their relevance to a query"


def _rerank(server: ServerContext, exchange: Exchange, request: RerankRequest) -> None:
    infer_by_hub_name(server, exchange, request, request.model or "", is_reranker)


ROUTES = [
    Route(
        "POST", "/rerank", _CODEC, Schema(_SUMMARY, EitherRerankRequest, list[Rank] | RerankReply), _rerank
    ),
    *(
        Route("POST", path, _CODEC, Schema(_SUMMARY, RerankRequest, RerankReply), _rerank)
        for path in ("/v1/rerank", "/v2/rerank")
    ),
]
