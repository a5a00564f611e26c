"""`POST /v1/embeddings`, for OpenAI's clients."""

from rowcall.server import metadata as documents
from rowcall.server.http.exchange import Exchange
from rowcall.server.repository.repository import Repository
from rowcall.wire.oip.http_body import Body
from rowcall.wire.openai import EmbeddingsCodec, asked_in, embeds


def embed(repository: Repository, exchange: Exchange, body: Body) -> None:
    """`model` is a served name, with or without its owner. Vectors of another model would be wrong ones."""
    asked = asked_in(body)
    name = asked.model if asked.model in repository.latest else asked.model.rpartition("/")[2]
    embedders = [n for n, served in repository.latest.items() if embeds(documents.model_of(served).signature)]
    served = repository.find(embedders[0] if not name and len(embedders) == 1 else name)
    exchange.codec = EmbeddingsCodec(asked, documents.model_of(served).traits.count_tokens)
    served.infer(exchange, body)
