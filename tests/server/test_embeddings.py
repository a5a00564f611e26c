"""The embeddings API through OpenAI's client. The model counts words, so each right vector is known."""

import json

import numpy as np
import openai
import pytest

import rowcall
from tests.server.test_routes import Embedder
from tests.text_folder import WORDS, text_folder

PROMPTS = {"query": "cat ", "document": "", "passage": "mat ", "greeting": "hello "}


def client_of(server):
    return openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="-", max_retries=0)


def with_prompts(folder, **settings):
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def words_read(client, **fields):
    reply = client.embeddings.create(model="m", input="sat", extra_body=fields)
    words = [WORDS[n] for n in np.flatnonzero(reply.data[0].embedding)]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == len(words)
    return " ".join(words)


@pytest.mark.parametrize("options", [{}, {"processes": True, "workers": 1}], ids=["threads", "processes"])
def test_a_prompt_replaces_the_default_and_the_cache_keeps_them_apart(serve, tmp_path, options):
    folder = with_prompts(text_folder(tmp_path), prompts=PROMPTS, default_prompt_name="greeting")
    client = client_of(server := serve(folder, cache=rowcall.Cache(), **options))
    for _ in range(2):
        assert words_read(client) == "sat hello"
        assert words_read(client, prompt_name="query") == "cat sat"
        assert words_read(client, prompt_name="document") == "sat"
        assert words_read(client, input_type="search_document") == "sat mat"
    assert server.dispatcher.stats().cache_hits == 4
    assert words_read(client, input_type="query") == "cat sat"
    assert words_read(client, input_type="greeting") == "sat hello"
    for field in ("prompt_name", "input_type"):
        with pytest.raises(openai.BadRequestError, match=f"{field}: expected .*greeting"):
            words_read(client, **{field: "clustering"})


def test_a_stored_row_is_not_used_once_its_prompt_has_changed(serve, tmp_path):
    folder = text_folder(tmp_path / "m")
    for word in ("the", "cat"):
        server = serve(with_prompts(folder, prompts={"query": f"{word} "}), cache=tmp_path / "cache")
        assert words_read(client_of(server), prompt_name="query") == f"{word} sat"
        server.stop()


def test_a_proxy_does_not_drop_the_prompt(serve, tmp_path):
    upstream = serve(with_prompts(text_folder(tmp_path), prompts=PROMPTS))
    client = client_of(serve(f"http://127.0.0.1:{upstream.port}/v2/models/m"))
    assert client.embeddings.create(model="m", input="sat").data
    with pytest.raises(openai.BadRequestError, match="cannot pass it on"):
        words_read(client, input_type="query")


def test_a_model_without_the_prompt(serve, tmp_path):
    client = client_of(serve(folder := text_folder(tmp_path)))
    assert words_read(client, input_type="query") == "sat"
    with pytest.raises(openai.BadRequestError, match=r"prompts \(none\)"):
        words_read(client, prompt_name="query")
    client = client_of(serve(with_prompts(folder, prompts={"query": "cat "}, default_prompt_name="query")))
    assert words_read(client, input_type="document") == "sat"


def test_a_prompt_that_the_pooling_must_leave_out_is_refused(serve, tmp_path):
    folder = with_prompts(text_folder(tmp_path), prompts=PROMPTS)
    steps = {"": "Transformer", "onnx": "Pooling"}
    (folder / "modules.json").write_text(
        json.dumps([{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in steps.items()])
    )
    (folder / "onnx/config.json").write_text('{"include_prompt": false}')
    client = client_of(serve(folder))
    assert words_read(client) == words_read(client, prompt_name="document") == "sat"
    with pytest.raises(openai.BadRequestError, match="cannot leave it out"):
        words_read(client, prompt_name="query")


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_dimensions_keep_the_leading_values_at_length_one(serve, tmp_path, encoding):
    client = client_of(serve(text_folder(tmp_path)))
    options = {"encoding_format": "float"} if encoding == "float" else {}
    texts = ["the the the cat cat cat cat hello", "hello"]
    reply = client.embeddings.create(model="m", input=texts, dimensions=4, **options)
    np.testing.assert_allclose([item.embedding for item in reply.data], [[0, 0, 0.6, 0.8], [0] * 4], 1e-6)
    for wrong in (0, len(WORDS) + 1):
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client.embeddings.create(model="m", input=texts, dimensions=wrong)


def test_the_list_of_models_usage_without_a_tokenizer_and_token_ids(serve):
    client = client_of(serve(Embedder()))
    assert [(model.id, model.object) for model in client.models.list()] == [("m", "model")]
    assert client.models.list().models == ["m"]  # as KServe has it
    assert client.embeddings.create(model="m", input="a").usage.total_tokens == 0
    for ids in ([[9906, 1917]], [9906, 1917]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="m", input=ids)
