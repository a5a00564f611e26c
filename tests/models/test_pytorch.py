import json
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import rowcall
from rowcall import InvalidInput, ModelError, Signature, TensorSpec
from rowcall.models.model import verdict_of

ROWS = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
Pair = namedtuple("Pair", "low high")


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.ReLU(inplace=True), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)
    )


def answer_of(module, *arrays):
    with torch.no_grad():
        return module.eval()(*(torch.tensor(array) for array in arrays)).numpy()


class Shaped(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, a, b):
        return self.shape(a - b, a + b)


def predict(model, inputs):
    with rowcall.Engine(model) as engine:
        return engine.predict(inputs)


def test_a_module_runs_for_inference_and_the_callers_stays_as_it_was():
    module, rows = network(), ROWS.copy()
    model = rowcall.load(module)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    first = model.run({"input": rows})["output"]
    assert module.training and all(p.requires_grad for p in module.parameters())
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    np.testing.assert_array_equal(rows, ROWS)
    np.testing.assert_allclose(first, answer_of(network(), ROWS), atol=1e-6)
    assert model.independence == "independent" and model.fingerprint is None
    nn.init.zeros_(module[1].weight)
    np.testing.assert_array_equal(model.run({"input": rows})["output"], first)


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        (lambda x, y: (x, y), ["output_0", "output_1"]),
        (lambda x, y: {"minus": x, "nothing": None, "plus": y}, ["minus", "plus"]),
        (Pair, ["low", "high"]),
        (lambda x, y: {"both": [x, y]}, ["both.0", "both.1"]),
    ],
)
def test_outputs_get_names(shape, names):
    for example in ({"b": ROWS, "a": ROWS}, (torch.tensor(ROWS), torch.tensor(ROWS))):
        answer = predict(rowcall.load(Shaped(shape), example=example), {"a": ROWS, "b": 3 * ROWS})
        assert list(answer) == names
        np.testing.assert_allclose(list(answer.values()), [-2 * ROWS, 4 * ROWS], rtol=1e-6)


def test_a_signature_names_the_tensors():
    specs = [TensorSpec(name, "float32", [None, 4]) for name in "pqrs"]
    model = rowcall.load(Shaped(lambda x, y: (x, y)), signature=Signature(specs[:2], specs[2:]))
    np.testing.assert_allclose(predict(model, {"q": ROWS, "p": 0 * ROWS})["r"], -ROWS)


def test_a_module_that_cannot_be_described_says_so():
    with pytest.raises(InvalidInput, match="example="):
        rowcall.load(Shaped(Pair))
    with pytest.raises(InvalidInput, match="forward's parameters, 'a', 'b'"):
        rowcall.load(Shaped(Pair), example={"x": ROWS, "y": ROWS})
    with pytest.raises(ModelError, match="cannot be multiplied"):
        rowcall.load(network(), example=np.zeros((2, 5)))


def test_wide_examples_and_narrow_weights():
    model = rowcall.load(network().to(torch.bfloat16), example=ROWS.astype(np.float64))
    assert model.signature.inputs[0].dtype == model.signature.outputs[0].dtype == np.float32
    np.testing.assert_allclose(predict(model, ROWS)["output"], answer_of(network(), ROWS), atol=0.02)


def test_batch_statistics_are_found():
    model = rowcall.load(Shaped(lambda x, y: x - y.mean(0)), example=(ROWS, ROWS))
    assert model.independence == "coupled"


def test_a_bad_index_is_its_callers_fault():
    model = rowcall.load(nn.Embedding(200, 2), example=np.array([[1, 2]]))
    with pytest.raises(InvalidInput, match="index"):
        predict(model, [[1, 200]])


def test_each_worker_has_a_module_of_its_own():
    with rowcall.Engine(network(), workers=2) as engine:
        assert len({id(replica._module) for replica in engine.replicas}) == 2
        np.testing.assert_allclose(engine.predict(ROWS)["output"], answer_of(network(), ROWS), atol=1e-6)


@pytest.mark.parametrize(("rows", "most"), [(2, None), (2, 4), (1, 1)])
def test_an_exported_program_takes_any_number_of_rows(tmp_path, rows, most):
    shapes = None if most == 1 else [{0: torch.export.Dim("rows", max=most)}]
    program = torch.export.export(network().eval(), (torch.tensor(ROWS[:rows]),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    for source in (tmp_path / "m.pt2", program):
        model = pickle.loads(pickle.dumps(rowcall.load(source)))
        assert model.independence == "independent" and model.fingerprint
        np.testing.assert_allclose(predict(model, ROWS)["output"], answer_of(network(), ROWS), atol=1e-6)


def test_a_program_with_keywords_constants_and_a_fixed_batch():
    class Scaled(nn.Module):
        def forward(self, x, times, *, shift):
            return {"y": x * times + shift}

    example = torch.tensor(ROWS)
    model = rowcall.load(torch.export.export(Scaled(), (example, 3), {"shift": example + 1}))
    assert model.independence == "coupled" and "dynamic_shapes" in model.independence_reason
    np.testing.assert_allclose(predict(model, {"x": ROWS, "shift": -ROWS})["y"], 2 * ROWS, atol=1e-6)


def test_a_program_exported_while_training_is_random_however_rarely():
    layers = nn.Sequential(nn.Dropout(1e-9), nn.TransformerEncoderLayer(4, 1, 4, 0.0, batch_first=True))
    example = (torch.tensor(ROWS[None]),)
    assert verdict_of(rowcall.load(torch.export.export(layers, example))).random
    assert rowcall.load(torch.export.export(layers.eval(), example)).independence == "independent"


def test_a_file_that_is_no_program(tmp_path):
    torch.save(network().state_dict(), tmp_path / "m.pt2")
    with pytest.raises(ModelError, match=r"torch\.export\.save"):
        rowcall.load(tmp_path / "m.pt2")


def test_resnet_50_from_the_hub():
    from transformers import AutoModelForImageClassification

    images = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype(np.float32)
    with torch.no_grad():
        reference = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        expected = reference(torch.tensor(images)).logits.numpy()
    model = rowcall.load("hf://microsoft/resnet-50")
    assert model.independence == "independent" and model.classes[8] == "hen"
    np.testing.assert_allclose(predict(model, images)["logits"], expected, atol=1e-4)


@pytest.fixture
def bert(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    module = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=200, **sizes))
    module.save_pretrained(tmp_path, max_shard_size="10KB")
    return module


def test_a_hugging_face_model_as_an_object_and_in_shards(bert, tmp_path):
    ids = np.arange(10).reshape(2, 5)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    assert (tmp_path / "model.safetensors.index.json").exists()
    answers = [predict(source, inputs)["logits"] for source in (bert, tmp_path)]
    with torch.no_grad():
        np.testing.assert_allclose(answers, [bert.eval()(torch.tensor(ids)).logits.numpy()] * 2, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}, "runs no code"),
        ({"auto_map": {"AutoModel": "mine.Mine"}, "num_hidden_layers": 2}, "lacks 16 of"),
    ],
)
def test_a_model_that_needs_its_own_code_is_refused(bert, tmp_path, change, message):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ModelError, match=message):
        rowcall.load(tmp_path)


def test_a_lambda_of_a_module_uses_the_copys_layers():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.Dropout())
            self.block = lambda x: self.layers(x)

        def forward(self, x):
            return self.block(x)

    module, rows = Network(), np.ones((2, 3), np.float32)
    model = rowcall.load(module, example=rows)
    expected = module.layers[0](torch.from_numpy(rows)).detach()
    torch.nn.init.zeros_(module.layers[0].weight)
    np.testing.assert_allclose(model.run({"x": rows})["output"], expected, atol=1e-6)
