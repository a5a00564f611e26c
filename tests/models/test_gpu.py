"""What needs a GPU, and what must happen without one. Nothing here is downloaded."""

import json
from concurrent.futures import wait

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import rowcall
from rowcall import InvalidInput, ModelError
from tests.graphs import save
from tests.serving import command

needs_torch = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
needs_onnx = pytest.mark.skipif(
    not torch.cuda.is_available() or "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="ONNX Runtime finds no GPU",
)
IMAGES = np.random.default_rng(0).normal(size=(200, 3, 32, 32)).astype(np.float32)


def network():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 64, 3),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.AdaptiveMaxPool2d(1),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5))


def expected():
    with torch.no_grad():
        return network().eval()(torch.tensor(IMAGES)).numpy()


def row_by_row(model, rows, name):
    with rowcall.Engine(model) as engine:
        futures = [engine.submit(rows[n : n + 1]) for n in range(len(rows))]
        return np.concatenate([future.result()[name] for future in futures])


def test_an_absent_device_is_an_error(digits):
    for model in (digits.path, network()):
        with pytest.raises(ModelError, match="cuda:63"):
            rowcall.load(model, device="cuda:63")
        with pytest.raises(InvalidInput, match="got 'tpu'"):
            rowcall.load(model, device="tpu")
        with pytest.raises(InvalidInput, match="of one kind"):
            rowcall.load(model, device=["cpu", "cuda"])


def test_a_list_of_devices_shares_the_batches():
    model = rowcall.load(network(), device=["cpu", "cpu"])
    runs = [0, 0]
    for index, replica in enumerate(model._replicas):
        replica._module.register_forward_hook(lambda *_, n=index: runs.__setitem__(n, runs[n] + 1))
    np.testing.assert_allclose(row_by_row(model, IMAGES, "output"), expected(), atol=1e-5)
    assert all(runs) and model.concurrency == 2


@needs_torch
@pytest.mark.parametrize("device", ["cuda", "cuda:0", ["cuda:0", "cuda:0"]])
def test_a_module(device):
    module, before = network(), torch.cuda.memory_allocated()
    model = rowcall.load(module, device=device)
    assert model.independence == "independent", model.independence_reason
    assert torch.cuda.memory_allocated() > before and module[0].weight.is_cpu
    np.testing.assert_allclose(row_by_row(model, IMAGES, "output"), expected(), atol=2e-3)  # TF32
    model.close()


@needs_torch
def test_a_module_stays_on_the_gpu_that_it_is_on_unless_told():
    module = network().cuda()
    assert rowcall.load(module)._module[0].weight.is_cuda
    np.testing.assert_allclose(
        row_by_row(rowcall.load(module, device="cpu"), IMAGES, "output"), expected(), atol=1e-5
    )
    assert module[0].weight.is_cuda


@needs_torch
def test_an_exported_program(tmp_path):
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(network().eval(), (torch.tensor(IMAGES[:2]),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    model = rowcall.load(tmp_path / "m.pt2", device="cuda")
    assert model.fingerprint != rowcall.load(tmp_path / "m.pt2").fingerprint
    np.testing.assert_allclose(row_by_row(model, IMAGES, "output"), expected(), atol=2e-3)


@needs_torch
def test_a_text_model(tmp_path):
    import transformers

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"abcdefghijklmnopqrstuvwxyz",
        *map(str, range(100)),
    ]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    texts = np.array([" ".join(words[5 + n % 7 : 6 + n]) for n in range(100)], object)
    on_gpu, on_cpu = (rowcall.load(tmp_path, device=device) for device in ("cuda", "cpu"))
    assert "same answers" in on_gpu.independence_reason
    np.testing.assert_allclose(
        *(row_by_row(model, texts, "embedding") for model in (on_gpu, on_cpu)), atol=1e-5
    )


@needs_torch
def test_a_bad_index_fails_alone():
    with rowcall.Engine(rowcall.load(nn.Embedding(200, 2), example=[[1]], device="cuda")) as engine:
        futures = [engine.submit([[index]]) for index in (1, 200, 2, -1, 3)]
        wait(futures)
        assert [type(f.exception()) for f in futures] == [type(None), InvalidInput] * 2 + [type(None)]


@needs_torch
def test_a_batch_that_does_not_fit_is_made_smaller():
    class Hungry(nn.Module):
        def forward(self, x):
            share = torch.cuda.get_device_properties(0).total_memory // 20
            torch.empty((len(x), share), dtype=torch.uint8, device=x.device)
            return 2 * x

    rows = IMAGES[:, 0, 0]
    with rowcall.Engine(rowcall.load(Hungry(), example=rows[:1], device="cuda"), max_batch=128) as engine:
        np.testing.assert_array_equal(engine.predict(rows)["output"], 2 * rows)
        assert engine.stats().batches > len(rows) // 20
    torch.cuda.empty_cache()


@needs_onnx
@pytest.mark.parametrize("device", ["cuda", ["cuda:0", "cuda:0"]])
def test_an_onnx_file(digits, device):
    model = rowcall.load(digits.path, device=device)
    assert model.independence == "independent" and model.fingerprint != rowcall.load(digits.path).fingerprint
    np.testing.assert_allclose(
        row_by_row(model, digits.rows, "output_probability"), digits.probabilities, atol=1e-5
    )


@needs_onnx
def test_an_onnx_batch_that_does_not_fit_is_made_smaller(tmp_path):
    """A row takes 64 MiB, and 4 GiB are left."""
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - (4 << 30), dtype=torch.uint8, device="cuda")
    path = save(
        tmp_path,
        """g (float[N, 1, 1] x) => (float[N, 1] y) <int64[1] last = {-1}> {
            size = Constant<value_ints = [1, 512, 32768]>()
            wide = Expand(x, size)
            inner = ReduceMax<keepdims = 0>(wide, last)
            y = ReduceMax(inner, last)
        }""",
    )
    rows = IMAGES[:100, :1, :1, 0]
    with rowcall.Engine(rowcall.load(path, device="cuda"), workers=1, max_batch=100) as engine:
        np.testing.assert_array_equal(engine.predict(rows)["y"], rows[:, 0])
        assert engine.stats().batches > 1
    del taken
    torch.cuda.empty_cache()


@needs_onnx
def test_a_split_model_across_the_gpu_and_the_cpu(digits, tmp_path):
    rowcall.split(digits.path, to=tmp_path / "parts", stages=2)
    model = rowcall.load(tmp_path / "parts", place={0: "cuda"})
    assert [stage.model.traits.on_gpu for stage in model.stages] == [True, False]
    np.testing.assert_allclose(
        row_by_row(model, digits.rows, "output_probability"), digits.probabilities, atol=1e-5
    )


@needs_torch
@pytest.mark.parametrize("options", [[], ["--processes"]])
def test_the_server(tmp_path, options):
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(network().eval(), (torch.tensor(IMAGES[:2]),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    with command(tmp_path / "m.pt2", "--device", "cuda", *options) as server:
        answers = row_by_row(f"http://127.0.0.1:{server.port}/v2/models/m", IMAGES, "output")
    np.testing.assert_allclose(answers, expected(), atol=2e-3)
