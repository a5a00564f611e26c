"""Rerankers, held against sentence-transformers' CrossEncoder."""

import json

import cohere
import numpy as np
import openai
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rowcall
from rowcall.backends.huggingface.sentence_config import read_sentence_config
from rowcall.backends.huggingface.tokenizer import WITHOUT_TYPES, read_tokenizer
from rowcall.models.description import describe
from rowcall.models.model_files import ModelFiles
from rowcall.server.ui.sample_request import curl_line
from tests.serving import Running, post
from tests.tiny_bert import LIMIT, change, cross_encoder_scores, tiny_bert

pytestmark = pytest.mark.slow

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "",
    "  Berlin has about 3.7 million inhabitants.\n",
    "Ça coûte 5 € — 高すぎる 🙂 [SEP]",
    "Many words about other towns. " * 120 + "Berlin has 3.7 million people.",
]
QUERIES = [QUERY] * len(DOCUMENTS)
IDENTITY = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


def scores(model, queries=QUERIES, documents=DOCUMENTS):
    with rowcall.Engine(model) as engine:
        return engine.predict({"query": queries, "document": documents})["score"]


def test_one_server_for_the_clients_of_openai_and_cohere():
    from sentence_transformers import SentenceTransformer

    logits = cross_encoder_scores(MARCO, QUERIES, DOCUMENTS)
    server = Running(["hf://intfloat/e5-small-v2", f"hf://{MARCO}"])
    try:
        url = f"http://{server.address}"
        results = (
            cohere.ClientV2("-", base_url=url).rerank(model=MARCO, query=QUERY, documents=DOCUMENTS).results
        )
        reply = openai.OpenAI(base_url=f"{url}/v1", api_key="-").embeddings.create(
            model="e5-small-v2", input=QUERY
        )
        unnamed = cohere.Client("-", base_url=url).rerank(query=QUERY, documents=DOCUMENTS, top_n=1).results
    finally:
        server.stop()
    order = [each.index for each in results]
    assert order == np.argsort(-logits).tolist() and [each.index for each in unnamed] == [2]
    np.testing.assert_allclose([r.relevance_score for r in results], 1 / (1 + np.exp(-logits[order])), 1e-3)
    vector = SentenceTransformer("intfloat/e5-small-v2", device="cpu").encode(QUERY)
    np.testing.assert_allclose(reply.data[0].embedding, vector, atol=1e-5)


@pytest.mark.parametrize("kind", ["old mark", "no mark", "saved", "saved with settings"])
def test_each_way_to_save_one(tmp_path, kind):
    import torch
    from sentence_transformers import CrossEncoder

    folder = tiny_bert(tmp_path / "bert", "Sequence", **(IDENTITY if kind == "old mark" else {}))
    if kind.startswith("saved"):
        options = {"max_length": 20, "activation_fn": torch.nn.Identity()}
        options |= {"prompts": {"q": "Find this: "}, "default_prompt_name": "q"}
        saved = CrossEncoder(str(folder), device="cpu", **(options if "settings" in kind else {}))
        saved.save(str(folder := tmp_path / "saved"), create_model_card=False)
    model = rowcall.load(folder)
    assert model.signature.inputs[0].name == "input_ids"
    assert '"query"' in curl_line("http://h/v2/models/m/infer", describe(model), with_key=False)
    raw = model.signatures["raw"]
    assert list(map(str, raw.inputs + raw.outputs)) == [
        "query: str [?]",
        "document: str [?]",
        "score: float32 [?]",
    ]
    np.testing.assert_allclose(scores(model), cross_encoder_scores(folder, QUERIES, DOCUMENTS), atol=1e-5)


def test_a_tokenizer_may_keep_the_token_types_from_the_network(tmp_path):
    typed = rowcall.load(folder := tiny_bert(tmp_path, "Sequence")).methods["raw"]
    change(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    np.testing.assert_allclose(scores(folder), cross_encoder_scores(folder, QUERIES, DOCUMENTS), atol=1e-5)
    assert rowcall.load(folder).methods["raw"].fingerprint != typed.fingerprint


def test_the_class_of_a_tokenizer_decides_on_the_token_types_too(tmp_path):
    folder = tiny_bert(tmp_path, "Sequence")
    change(folder / "tokenizer_config.json", tokenizer_class="DistilBertTokenizer")
    np.testing.assert_allclose(scores(folder), cross_encoder_scores(folder, QUERIES, DOCUMENTS), atol=1e-5)


@pytest.mark.parametrize("kind", ["Bert", "DebertaV2", *WITHOUT_TYPES])
def test_a_tokenizer_that_is_read_without_transformers_gives_the_same_types(tmp_path, kind):
    import transformers

    name = kind if kind == "TokenizersBackend" else f"{kind}Tokenizer"
    change(tiny_bert(tmp_path, "Sequence") / "tokenizer_config.json", tokenizer_class=name)
    files = ModelFiles(tmp_path / "config.json")
    own = read_tokenizer(files, {}, read_sentence_config(files, cross_encoder=True), by_transformers=False)
    assert own.gives_types == ("token_type_ids" in getattr(transformers, name).model_input_names)


def test_a_problem_type_makes_one_label_a_score_of_one_text(tmp_path):
    folder = tiny_bert(tmp_path, "Sequence", problem_type="regression")
    signature = rowcall.load(folder).signature
    assert [spec.name for spec in signature.inputs] == ["text"]
    expected = cross_encoder_scores(folder, QUERIES, DOCUMENTS)
    change(folder / "config.json", sentence_transformers={})
    np.testing.assert_allclose(scores(folder), expected, atol=1e-5)


@pytest.fixture(scope="module", params=["right", "left"])
def cutters(request, tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tiny_bert(tmp_path_factory.mktemp("m"), "Sequence")
    change(folder / "tokenizer_config.json", truncation_side=request.param)
    return rowcall.load(folder).methods["raw"], AutoTokenizer.from_pretrained(folder)


@given(st.integers(0, 2 * LIMIT), st.integers(0, 2 * LIMIT))
@settings(max_examples=40)
@example(40, 40)
@example(14, 15)
@example(15, 15)
@example(3, 2000)
@example(900, 2000)
@example(2000, 900)
def test_a_pair_is_cut_as_the_tokenizer_cuts_it(cutters, first, second):
    model, tokenizer = cutters
    query, document = (" ".join(str(n % 97) for n in range(count)) for count in (first, second))
    (pair,) = model._encode({"query": np.array([query], object), "document": np.array([document], object)})
    expected = tokenizer([(query, document)], truncation="longest_first")
    assert ([pair.ids], [pair.type_ids]) == (expected["input_ids"], expected["token_type_ids"])
    assert pair.overflowing == (first + second + 3 > LIMIT)


def test_the_routes_and_the_cache_keep_logits_scores_and_cut_documents_apart(tmp_path):
    import torch

    folder, documents = tiny_bert(tmp_path, "Sequence"), ["one two three four", "one two", "five"]
    logits = cross_encoder_scores(folder, [QUERY] * 3, documents, activation_fn=torch.nn.Identity())
    sigmoids = cross_encoder_scores(folder, [QUERY] * 3, documents)
    server = Running(folder, cache=rowcall.Cache())
    try:
        client = server.connect()
        for fields, expected in [
            ({}, sigmoids),
            ({"raw_scores": True}, logits),
            ({"max_tokens_per_doc": 2}, sigmoids[[1, 1, 2]]),
        ]:
            ranks = client.ask(post({"query": QUERY, "texts": documents, **fields}, path="/rerank")).json
            by_index = [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
            np.testing.assert_allclose(by_index, expected, atol=1e-5)
        record = client.ask(post({"query": QUERY, "document": "five"}, path="/models/m/predict")).json
        assert record == {"score": pytest.approx(sigmoids[2], abs=1e-5)}
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"sbert_ce_default_activation_function": "torch.nn.Tanh"}, {}, "got torch.nn.Tanh"),
        ({"labels": ("yes", "no"), **IDENTITY}, {}, "got 2 labels"),
        (IDENTITY, {"example": {"input_ids": [[1, 2]], "attention_mask": [[1, 1]]}}, "token_type_ids"),
    ],
)
def test_one_that_cannot_be_followed_keeps_its_tensors_and_says_why(tmp_path, caplog, config, options, cause):
    model = rowcall.load(tiny_bert(tmp_path, "Sequence", **config), **options)
    assert list(model.signatures) == ["default"] and model.signature.inputs[0].name == "input_ids"
    assert "takes no pairs of texts" in caplog.text and cause in caplog.text


def test_a_job_reads_a_lone_text_column_only_if_it_is_named(tmp_path):
    model, table = rowcall.load(tiny_bert(tmp_path, "Sequence")), pa.table({"query": ["a"], "text": ["b"]})
    assert "score" in rowcall.predict(model, table, inputs={"document": "text"}).column_names
    with pytest.raises(rowcall.InvalidInput, match="document"):
        rowcall.predict(model, table)


def test_the_tokenizer_enters_only_the_raw_fingerprint(tmp_path):
    before = rowcall.load(folder := tiny_bert(tmp_path, "Sequence", **IDENTITY))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 9}))
    after = rowcall.load(folder)
    assert (
        before.fingerprint == after.fingerprint
        and before.methods["raw"].fingerprint != after.methods["raw"].fingerprint
    )


@pytest.mark.parametrize("family", ["Bert", "Camembert", "Electra", "Roberta", "XLMRoberta"])
def test_the_last_layer_finishes_only_the_first_token_and_the_logits_stay(tmp_path, family):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    kind = getattr(transformers, f"{family}ForSequenceClassification")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.set_seed(0)
    reference = kind(kind.config_class(vocab_size=200, initializer_range=0.7, **sizes)).eval()
    reference.save_pretrained(tmp_path)
    model, ids = rowcall.load(tmp_path), np.arange(3, 43).reshape(2, 20)
    rows = {"input_ids": ids, "attention_mask": (ids < 38).astype(int), "token_type_ids": ids % 2}
    with torch.no_grad(), FlopCounterMode(display=False) as theirs:
        expected = reference(**{name: torch.tensor(array) for name, array in rows.items()}).logits
    with FlopCounterMode(display=False) as ours:
        np.testing.assert_allclose(model.run(rows)["logits"], expected, atol=1e-5)
    assert 0 < ours.get_total_flops() < 0.8 * theirs.get_total_flops()
