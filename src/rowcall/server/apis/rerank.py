"""The rerank APIs of Cohere and of Text Embeddings Inference."""

from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, infer_by_hub_name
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
    Route("POST", "/rerank", _rerank, _SUMMARY, list[Rank] | RerankReply, EitherRerankRequest, _CODEC),
    *(
        Route("POST", path, _rerank, _SUMMARY, RerankReply, RerankRequest, _CODEC)
        for path in ("/v1/rerank", "/v2/rerank")
    ),
]
