"""PyTorch on ONNX Runtime, held against PyTorch itself."""

import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import rowcall
from rowcall import InvalidInput
from rowcall.optimizers.candidates.onnx_runtime import OnnxRuntime
from rowcall.optimizers.candidates.openvino import OpenVino
from rowcall.optimizers.network import network_of
from tests.optimizers.harness import ROWS, answer, only_trial, statuses
from tests.text_folder import text_folder
from tests.tiny_bert import tiny_bert

pytestmark = pytest.mark.slow  # the exporter takes seconds to import


def eager(module, rows):
    with torch.no_grad():
        return module(torch.tensor(rows)).numpy()


def module_of(forward):
    return type("Net", (nn.Module,), {"forward": lambda self, x: forward(x)})()


def test_a_program_is_built_in_a_child_and_keeps_its_answers_and_fingerprint(search, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 600), nn.ReLU(), nn.Linear(600, 3)).eval()
    rows = {0: torch.export.Dim("rows", max=50)}
    torch.export.save(
        torch.export.export(module, (torch.ones(2, 8),), dynamic_shapes=[rows]), tmp_path / "m.pt2"
    )
    tried = search(OnnxRuntime(), child=True)
    first, second = (rowcall.load(tmp_path / "m.pt2", optimize="exact") for _ in range(2))
    assert tried == ["onnxruntime"] and statuses(second) == {"onnxruntime": "kept"}
    for model in (first, second, pickle.loads(pickle.dumps(second))):
        assert model.fingerprint == rowcall.load(tmp_path / "m.pt2").fingerprint
        np.testing.assert_allclose(answer(model, ROWS), eager(module, ROWS), atol=1e-5)
        assert model.passed_on == 0
    # ONNX Runtime's ReLU need not pass NaN on.
    assert np.isnan(answer(first, np.vstack([ROWS[:3], ROWS[:1] * np.nan]))).any(axis=1).tolist() == [
        0,
        0,
        0,
        1,
    ]
    assert first.passed_on == 1


def test_shapes_that_take_another_path_than_the_export_did_get_their_own_answers(search, store):
    def forward(x):
        return x.sum(1) * (2 if x.shape[1] in (1, 17) or x.shape[1] % 25 == 0 or x.shape[1] > 100 else 1)

    search(OnnxRuntime())
    signature = rowcall.Signature(*([rowcall.TensorSpec("x", "f4", s)] for s in ([None, None], [None])))
    model = rowcall.load(module_of(forward), signature=signature, example=ROWS[:5], optimize="exact")
    assert statuses(model) == {"onnxruntime": "kept"}
    for length in range(120):
        rows = np.ones((2, length), np.float32)
        assert answer(model, rows).tolist() == forward(rows).tolist()
    assert model.passed_on == 2 * len({0, 1, 17, 25, 50, 75, *range(100, 120)})
    assert model.fingerprint is None and not store.exists()


def test_an_image_model_with_no_example_runs_any_size(search):
    search(OnnxRuntime())
    module = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = rowcall.load(module, optimize="exact")
    assert model.traits.optimization.summary.endswith("onnxruntime form, checked on made-up rows")
    for shape in ((1, 3, 40, 57), (5, 3, 300, 12)):
        images = np.random.default_rng(0).random(shape, np.float32)
        np.testing.assert_allclose(answer(model, images), eager(module, images), atol=1e-5)
    assert model.passed_on == 0


def test_a_module_that_fixes_its_batch_size_runs_row_by_row(search):
    search(OnnxRuntime())
    model = rowcall.load(module_of(lambda x: x.view(len(x), 2, 4).sum(1)), example=ROWS, optimize="exact")
    np.testing.assert_allclose(answer(model, ROWS[:5]), ROWS[:5, :4] + ROWS[:5, 4:], atol=1e-6)
    assert model.passed_on == 0


@pytest.mark.parametrize(
    ("forward", "status", "reason"),
    [
        (lambda x: x * 2 if x.sum() > 1e9 else x + 1, "rejected", "could not be built"),
        (
            lambda x: x * (1.001 if torch.compiler.is_exporting() else 1),
            "rejected",
            "more than float rounding",
        ),
        (lambda x: x - x.mean(0), "unavailable", "the original is coupled"),
    ],
)
def test_the_original_runs_if_its_export_is_not_the_same_model(search, caplog, forward, status, reason):
    search(OnnxRuntime())
    model = rowcall.load(module_of(forward), example=ROWS, optimize="exact")
    assert only_trial(model).status == status and reason in only_trial(model).reason
    assert "the model runs as it is" in caplog.text
    assert np.array_equal(answer(model, ROWS), eager(module_of(forward), ROWS))


@pytest.mark.parametrize(("candidate", "level"), [(OnnxRuntime(), "exact"), (OpenVino("float32"), "fast")])
def test_an_index_that_pytorch_refuses_is_still_refused(search, candidate, level):
    search(candidate)
    module, ids = nn.Embedding(30, 4), np.random.default_rng(0).integers(30, size=(300, 5))
    model = rowcall.load(module, example=ids, optimize=level)
    assert np.array_equal(answer(model, ids), eager(module, ids)) and model.passed_on == 0
    for bad in (-1, 30, 1 << 32):
        with pytest.raises(InvalidInput, match="index out of range"):
            answer(model, [[1, 2, 3, 4, 5], [1, 2, bad, 4, 5]])


@pytest.mark.parametrize(("candidate", "level"), [(OnnxRuntime(), "exact"), (OpenVino("float32"), "fast")])
def test_values_that_pytorch_refuses_in_other_operators(search, candidate, level):
    def forward(x):
        torch._assert_async((x[:, 3] != 7).all())
        marks = torch.zeros(x.shape[0], 9)
        marks[torch.arange(x.shape[0]), x[:, 2]] = 2
        return marks.scatter(1, x[:, 1:2], 1.0) + nn.functional.one_hot(x[:, 0], 9)

    search(candidate)
    module, ids = module_of(forward), np.random.default_rng(0).integers(7, size=(300, 4))
    model = rowcall.load(module, example=ids, optimize=level)
    assert np.array_equal(answer(model, ids - [0, 0, 3, 0]), eager(module, ids - [0, 0, 3, 0]))
    assert model.passed_on == 0
    for bad in ([9, 0, 0, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 9, 0, 0], [0, 0, 9, 0], [0, 0, 0, 7]):
        with pytest.raises(InvalidInput):
            answer(model, [bad, [0, 0, 0, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("level", ["exact", "fast"] if os.environ.get("ROWCALL_TEST_ALL") else ["exact"])
def test_a_reranker_is_checked_and_run_on_pairs(search, tmp_path, level):
    search(OnnxRuntime() if level == "exact" else OpenVino("float32"))
    folder = tiny_bert(tmp_path / "m", "Sequence", sentence_transformers={})
    original, model = rowcall.load(folder), rowcall.load(folder, optimize=level)
    assert only_trial(model).status == "kept" and only_trial(model).differences[0].output == "score"
    pairs = {"query": ["hello", "the cat", "1 " * 100], "document": ["the cat sat on the mat.", "", "cat"]}
    np.testing.assert_allclose(
        answer(model.methods["raw"], pairs), answer(original.methods["raw"], pairs), atol=1e-4
    )
    assert network_of(model.methods["raw"]) is network_of(model) and network_of(model).passed_on == 0
    assert (model.methods["raw"].fingerprint == original.methods["raw"].fingerprint) == (level == "exact")


def test_a_text_model_s_network(search, tmp_path):
    import transformers

    torch.manual_seed(0)
    folder = text_folder(tmp_path / "m")
    (folder / "onnx/model.onnx").unlink()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 64, "vocab_size": 200}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    search(OnnxRuntime())
    original, model = rowcall.load(folder), rowcall.load(folder, optimize="exact")
    texts = ["hello", "the cat sat on the mat.", "1 " * 100, "cat"]
    np.testing.assert_allclose(answer(model, texts), answer(original, texts), atol=1e-5)
    assert model.fingerprint == original.fingerprint and network_of(model).passed_on == 0
    assert model.traits.optimization.summary.endswith("onnxruntime form, checked on built-in sentences")
    assert "alone and in batches" in model.independence_reason
