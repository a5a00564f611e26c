"""The rerank routes, on a function. tests/models/test_rerankers.py has the hub's rerankers."""

import cohere
import numpy as np
import pytest

import rowcall
from tests.server.test_routes import Embedder
from tests.serving import get, post

DOCUMENTS = ["a dog", "the cat sat", "the dog", "a bird"]
SCORES = [(1, 2.0), (2, 1.0), (0, 0.0), (3, 0.0)]  # for "the cat". A tie keeps the documents' order


def shared_words(query, document):
    counts = [len(set(q.split()) & set(d.split())) for q, d in zip(query, document, strict=True)]
    return {"score": np.where(document == "broken", np.nan, counts)}


@pytest.fixture
def server(serve):
    return serve(rowcall.load(shared_words, example={"query": ["a", "b"], "document": ["a", "c"]}))


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_clients(server, kind):
    client = kind(api_key="-", base_url=f"http://{server.address}")
    for top_n in (None, 2, 9):
        results = client.rerank(model="m", query="the cat", documents=DOCUMENTS, top_n=top_n).results
        assert [(each.index, each.relevance_score) for each in results] == SCORES[:top_n]
    assert client.rerank(model="m", query="the cat", documents=[]).results == []
    with pytest.raises(cohere.NotFoundError, match="this server has 'm'"):
        client.rerank(model="rerank-v3.5", query="the cat", documents=DOCUMENTS)
    if kind is cohere.Client:
        documents = [{"text": "a dog", "title": "Dogs"}, "the cat sat"]
        results = client.rerank(query="the cat", documents=documents, return_documents=True).results
        assert [each.document.text for each in results] == ["the cat sat", "a dog"]


def test_the_first_route_answers_in_the_form_that_it_was_asked_in(server):
    client = server.connect()
    reply = client.ask(post({"query": "the cat", "texts": DOCUMENTS, "truncate": True}, path="/rerank"))
    assert reply.json == [{"index": n, "score": score} for n, score in SCORES]
    reply = client.ask(post({"query": "cat", "texts": ["a cat"], "return_text": True}, path="/rerank"))
    assert reply.json == [{"index": 0, "score": 1, "text": "a cat"}]
    reply = client.ask(post({"query": "cat", "documents": ["a cat"]}, path="/rerank"))
    assert reply.json == {"model": "m", "results": [{"index": 0, "relevance_score": 1}]}
    assert {"/rerank", "/v1/rerank", "/v2/rerank"} < set(client.ask(get("/openapi.json")).json["paths"])


def test_what_cannot_be_answered_says_why(server, serve):
    client, good = server.connect(), {"query": "a", "documents": ["a"]}
    for path, change, status, cause in [
        ("/rerank", {"texts": ["a"]}, 400, "either `texts` or `documents`"),
        ("/v2/rerank", {"documents": None, "texts": ["a"]}, 400, "unknown field `texts`"),
        ("/v2/rerank", {"instruction": "Find recipes"}, 400, "unknown field `instruction`"),
        ("/v2/rerank", {"documents": ["a b c"], "max_tokens_per_doc": 2}, 400, "cannot count"),
        ("/rerank", {"truncate": False}, 400, "cannot keep this model from cutting"),
        ("/rerank", {"truncation_direction": "Left"}, 400, "truncation_direction"),
        ("/v1/rerank", {"rank_fields": ["title"]}, 400, "rank_fields"),
        ("/v1/rerank", {"max_chunks_per_doc": 10}, 400, "max_chunks_per_doc"),
        ("/v2/rerank", {"top_n": 0}, 400, "top_n"),
        ("/v2/rerank", {"documents": ["a"] * 2049}, 400, "2,048"),
        ("/v2/rerank", {"query": "a" * 40_000}, 400, "32768"),
        ("/v2/rerank", {"documents": ["a", "broken"]}, 500, "a finite score"),
    ]:
        reply = client.ask(post(good | change, path=path))
        assert reply.status == status and cause in reply.json["message"] and cause in reply.json["error"]
    reply = serve(Embedder()).connect().ask(post(good | {"model": "m"}, path="/rerank"))
    assert reply.status == 400 and "'query' and 'document'" in reply.json["message"]
