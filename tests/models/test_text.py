import json
import logging
import pickle
import shutil
from pathlib import Path

import numpy as np
import openai
import pyarrow.parquet as pq
import pytest

import rowcall
from rowcall import InvalidInput, ModelError
from tests.serving import command
from tests.test_command import run

ONNX = "hf://Xenova/all-MiniLM-L6-v2"
ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "A fine film.",
    "",
    "  Dull, slow and far too long;\tI left before the end.\n",
    "Ça coûte 5 € — 高すぎる 🙂",
    "word " * 200,  # beyond the 128 tokens at which its tokenizer.json cuts
    "yes",
    "A [SEP] in the middle, and a \0 too",
]


@pytest.fixture(scope="module")
def reference():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(ORIGINAL, device="cpu")


@pytest.fixture(scope="module")
def model():
    return rowcall.load(ONNX)


@pytest.fixture
def folder(minilm, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"):
        (tmp_path / "m" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "m" / name).symlink_to(minilm(name))
    return tmp_path / "m"


def embed(model, texts=TEXTS):
    with rowcall.Engine(model) as engine:
        return engine.predict(texts)["embedding"]


def test_embeddings_agree_with_sentence_transformers(model, reference):
    assert [str(spec) for spec in (*model.signature.inputs, *model.signature.outputs)] == [
        "text: str [?]",
        "embedding: float32 [?, 384]",
    ]
    assert model.independence == "independent" and "same answers" in model.independence_reason
    np.testing.assert_allclose(embed(model), reference.encode(TEXTS), atol=1e-5)
    assert model.run({"text": np.array([], object)})["embedding"].shape == (0, 384)


def test_safetensors_follow_the_limit_in_their_own_files_and_say_so(reference, caplog):
    texts = [*TEXTS, "many different words here " * 100, "x " * 300]
    with caplog.at_level(logging.WARNING, "rowcall"), rowcall.Engine(f"hf://{ORIGINAL}") as engine:
        np.testing.assert_allclose(engine.predict(texts)["embedding"], reference.encode(texts), atol=1e-5)
        engine.predict(["y " * 300])
    assert caplog.text.count("cut at the limit of 256 tokens") == 1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("cls", "cls"), ("max", "max"), ("last", "lasttoken"), ("weighted_mean", "weightedmean")],
)
def test_each_pooling(reference, ours, theirs):
    from sentence_transformers import SentenceTransformer

    other = SentenceTransformer(modules=[reference[0], type(reference[1])(384, theirs)], device="cpu")
    np.testing.assert_allclose(
        embed(rowcall.load(ONNX, pooling=ours, normalize=False)), other.encode(TEXTS), atol=1e-4
    )


def test_a_saved_folder_says_how_to_pool_and_what_to_prompt(reference, tmp_path):
    from sentence_transformers import SentenceTransformer

    pooling = type(reference[1])(384, ("cls", "mean_sqrt_len_tokens"))
    other = SentenceTransformer(
        modules=[reference[0], pooling],
        prompts={"q": "query: "},
        default_prompt_name="q",
        truncate_dim=500,
        device="cpu",
    )
    other.save(str(tmp_path), create_model_card=False)
    for name, change in (
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 16}}}),
        ("tokenizer_config.json", {"do_lower_case": False}),
    ):
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | change))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embed(tmp_path), expected, atol=1e-4)

    steps = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(
        json.dumps([*steps, {"type": "sentence_transformers.models.Dense", "path": "2"}])
    )
    with pytest.raises(ModelError, match="cannot run the steps 'Dense'"):
        rowcall.load(tmp_path)


def test_a_quantised_network_answers_each_text_as_if_alone():
    model = rowcall.load(f"{ONNX}/onnx/model_quantized.onnx")
    assert model.independence == "independent" and "runs alone" in model.independence_reason
    alone = [model.run({"text": np.array([text], object)})["embedding"][0] for text in TEXTS]
    np.testing.assert_array_equal(embed(model), alone)


def test_a_classifier_agrees_with_the_pipeline_of_transformers():
    from transformers import pipeline

    expected = pipeline("text-classification", SENTIMENT, top_k=None, device="cpu")(TEXTS)
    model = rowcall.load(f"hf://{SENTIMENT}")
    with rowcall.Engine(model) as engine:
        answer = engine.predict({"text": TEXTS})
    assert list(model.classes) == ["NEGATIVE", "POSITIVE"]
    assert answer["label"].tolist() == [best["label"] for best, _ in expected]
    scores = [[s["score"] for s in sorted(row, key=lambda s: s["label"])] for row in expected]
    np.testing.assert_allclose(answer["scores"], scores, atol=1e-5)


def test_the_fingerprint_follows_what_decides_the_answers(model, minilm, folder):
    commit = Path(minilm("config.json")).parent.name
    assert rowcall.load(f"{ONNX}@{commit}").fingerprint == model.fingerprint
    assert rowcall.load(folder, normalize=False).fingerprint != model.fingerprint
    assert folder / "sentence_bert_config.json" in rowcall.load(folder).traits.files  # for --watch
    (folder / "sentence_bert_config.json").write_bytes(b'\xef\xbb\xbf{"max_seq_length": 8}\r\n')
    assert rowcall.load(folder).fingerprint != model.fingerprint


def test_it_travels_without_its_files(model, folder):
    data = pickle.dumps(rowcall.load(folder))
    shutil.rmtree(folder)
    arrived = pickle.loads(data)
    assert arrived.fingerprint == model.fingerprint
    np.testing.assert_allclose(embed(arrived), embed(model), atol=1e-6)


def test_what_cannot_be_loaded_says_why(folder, digits):
    with pytest.raises(InvalidInput, match="OWNER/REPO"):
        rowcall.load("hf://minilm")
    with pytest.raises(InvalidInput, match="holds no code"):
        rowcall.load(f"{ONNX}/model.joblib")
    with pytest.raises(ModelError, match=r"no absent\.onnx"):
        rowcall.load(f"{ONNX}/absent.onnx")
    with pytest.raises(InvalidInput, match="pooling= is for an embedding model"):
        rowcall.load(digits.path, pooling="cls")
    (folder / "onnx/model.onnx").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="pickled weights are not loaded"):
        rowcall.load(folder)


def test_the_command_writes_embeddings_beside_the_text(model, tmp_path):
    (tmp_path / "reviews.csv").write_text('stars,review\n5,"Good, really"\n1,007\n2,N/A\n3,Bad\n4,\n')
    done = run("predict", ONNX, tmp_path / "reviews.csv", "-o", tmp_path / "out.parquet")
    assert done.returncode == 0, done.stderr
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert list(table) == ["stars", "review", "embedding"]
    np.testing.assert_allclose(
        table["embedding"], embed(model, ["Good, really", "007", "N/A", "Bad", ""]), atol=1e-6
    )


def test_the_openai_client(reference, digits):
    expected = reference.encode(TEXTS)
    with command(ONNX, digits.path, models=2) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0)
        for options in ({}, {"encoding_format": "float"}):  # its default is base64
            reply = client.embeddings.create(model="all-MiniLM-L6-v2", input=TEXTS, **options)
            np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
        reply = client.embeddings.create(
            model="Xenova/all-MiniLM-L6-v2", input="A fine film.", dimensions=384
        )
        assert (len(reply.data), reply.usage.prompt_tokens) == (1, 6)
        with pytest.raises(openai.NotFoundError, match="all-MiniLM-L6-v2"):
            client.embeddings.create(model="text-embedding-3-small", input="a")
        for wrong in ({"input": []}, {"input": [[1, 2]]}, {"dimensions": 385}, {"model": "digits"}):
            with pytest.raises(openai.BadRequestError, match="expected"):
                client.embeddings.create(**{"model": "all-MiniLM-L6-v2", "input": "a", **wrong})
