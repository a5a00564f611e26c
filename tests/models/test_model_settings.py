"""Settings and forms of models that change the answer: each is followed or refused."""

import json

import numpy as np
import pandas as pd
import pytest

import rowcall
from rowcall import ModelError
from tests.serving import Running, post
from tests.text_folder import text_folder
from tests.tiny_bert import tiny_bert


def test_a_classifier_reads_the_second_text_of_a_pair(tmp_path):
    from transformers import pipeline

    model = rowcall.load(tiny_bert(tmp_path, "Sequence", labels="abc"), truncate=True)
    rows = pd.DataFrame(
        {"id": [1, 2, 3], "text": "the cat sat", "text_pair": ["hello", "", "on a mat " * 20]}
    )
    own = pipeline("text-classification", str(tmp_path), top_k=None, truncation=True, device="cpu")
    pairs = rows[["text", "text_pair"]].to_dict("records")
    for given, data in ((pairs, rows), (list(rows["text"]), rows[["id", "text"]])):
        expected = [
            [each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in own(given)
        ]
        np.testing.assert_allclose(np.stack(rowcall.predict(model, data)["scores"]), expected, atol=1e-5)


def test_a_classifier_refuses_a_text_that_it_cannot_read_whole(tmp_path):
    folder, long = tiny_bert(tmp_path / "m", "Sequence", labels="abc"), "on a mat " * 20
    strict, cutting = rowcall.load(folder), rowcall.load(folder, truncate=True)
    assert strict.fingerprint != cutting.fingerprint
    cutting.fingerprint = strict.fingerprint  # as in a cache from when every long text was cut
    with rowcall.Engine(cutting, cache=tmp_path / "cache") as engine:
        engine.predict(["the cat " * 15, long])
    with rowcall.Engine(strict, cache=tmp_path / "cache") as engine:
        for rows in ({"text": [long]}, {"text": ["the cat " * 8], "text_pair": ["a mat " * 8]}):
            with pytest.raises(rowcall.InvalidInput, match=r"at most 32 tokens.*truncate=True"):
                engine.predict(rows)
        engine.predict(["the cat " * 15])
        assert engine.stats().cache_hits == 1


@pytest.mark.parametrize("family", ["Bart", "GPT2"])
def test_a_classifier_that_reads_the_last_token_answers_as_transformers_does(family, tmp_path):
    import torch
    import transformers

    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    folder = tiny_bert(tmp_path, "Sequence")
    config = transformers.BartConfig(
        vocab_size=30522, d_model=8, init_std=0.7, eos_token_id=102, pad_token_id=0, **sizes
    )
    if family == "GPT2":  # it has no token for padding
        config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, initializer_range=0.7)
    (network := getattr(transformers, f"{family}ForSequenceClassification")(config).eval()).save_pretrained(
        folder
    )
    tokenizer, texts = transformers.BertTokenizer.from_pretrained(folder), ["hello", "the cat sat on the mat"]
    with torch.no_grad():
        expected = [
            network(tokenizer(text, return_tensors="pt").input_ids).logits.softmax(1)[0] for text in texts
        ]
    with rowcall.Engine(folder) as engine:
        np.testing.assert_allclose(engine.predict(texts)["scores"], np.stack(expected), atol=1e-4)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("exported", [False, True])
def test_an_output_that_ends_in_squeeze_keeps_its_row_axis(exported, width):
    import torch

    class Squeezes(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    module, rows = Squeezes(4, width), torch.rand(5, 4)
    shapes = [{0: torch.export.Dim("rows")}]
    model = rowcall.load(torch.export.export(module, (rows,), dynamic_shapes=shapes) if exported else module)
    assert model.independence == "independent"
    with rowcall.Engine(model) as engine:
        for count in (1, 5):
            got, expected = engine.predict(rows[:count].numpy())["output"], module(rows).detach()[:count]
            np.testing.assert_allclose(got, expected.numpy(), atol=1e-6, strict=True)


def test_an_image_setting_that_rowcall_does_not_know_is_left_to_transformers():
    import transformers
    from PIL import Image

    from rowcall.backends.images.processor_config import read_preparation

    settings = {
        "image_processor_type": "CLIPImageProcessor",
        "size": 32,
        "crop_size": 32,
        "use_square_size": True,
    }
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 90, 3), dtype="u1"))
    own = transformers.CLIPImageProcessorPil.from_dict(dict(settings))(image, return_tensors="np")
    np.testing.assert_allclose(read_preparation(settings, "")(image), own["pixel_values"][0], atol=1e-5)


def test_the_weights_that_the_config_names_are_the_ones_that_run(tmp_path):
    folder, other = (tiny_bert(tmp_path / str(seed), "Sequence", seed, "ab") for seed in (0, 1))
    (folder / "tuned.safetensors").write_bytes((other / "model.safetensors").read_bytes())
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "tuned.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    rows = pd.DataFrame({"text": ["hello"]})
    np.testing.assert_allclose(*(rowcall.predict(each, rows)["scores"][0] for each in (folder, other)))


def statuses(model, path, bodies):
    server = Running(model)
    try:
        return [server.connect().ask(post(body, path=path)).status for body in bodies]
    finally:
        server.stop()


def test_a_request_that_forbids_truncation_gets_no_answer_for_a_cut_text(tmp_path):
    cases = [("a cat", False), ("a cat " * 40, True), ("a cat " * 40, False)]
    bodies = [{"query": "cat", "texts": [text], "truncate": cut} for text, cut in cases]
    assert statuses(tiny_bert(tmp_path / "ranker", "Sequence"), "/rerank", bodies) == [200, 200, 400]
    fields = [
        {"user": "u", "truncate": "END"},
        {"truncate": False},
        {"truncate": "START"},
        {"normalize": False},
    ]
    bodies = [{"model": "m", "input": "the cat"} | each for each in fields]
    assert statuses(text_folder(tmp_path / "embedder"), "/v1/embeddings", bodies) == [200, 400, 400, 400]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("m.keras", "a Keras model.*export it to ONNX"),
        ("m.PTH", "a PyTorch checkpoint.*pass the module"),
        ("rows.csv", "looks like data.*the model first"),
        ("m.xyz", "not a model of any kind"),
        ("m/saved_model.pb", "a TensorFlow SavedModel"),
    ],
)
def test_a_model_of_another_kind_is_named_as_that(file, message, tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / file).write_bytes(b"PK\3\4" + bytes(60))
    with pytest.raises(ModelError, match=message):
        rowcall.load(tmp_path / file.partition("/")[0])
