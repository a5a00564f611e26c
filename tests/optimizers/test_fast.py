"""Candidates that may change answers. The 16-bit ones run on the CPU, and on a GPU where there is one."""

import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import rowcall
from rowcall import InvalidInput, ModelError
from rowcall.optimizers import sentences
from rowcall.optimizers.candidates import CANDIDATES, openvino
from rowcall.optimizers.candidates.candidate import Runner
from rowcall.optimizers.candidates.openvino import OpenVino
from rowcall.optimizers.network import network_of
from tests.graphs import save
from tests.models.test_gpu import needs_onnx, needs_torch
from tests.optimizers.harness import (
    ROWS,
    WEIGHTS,
    AutocastOnCpu,
    OnnxHalfOnCpu,
    answer,
    linear,
    only_trial,
    statuses,
)
from tests.text_folder import text_folder

HAS_BFLOAT16 = "BF16" in openvino._core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Net(nn.Module):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.layers = name, nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 16))

    def forward(self, x):
        return {self.name: self.layers(x)}


def in_bfloat16(module, rows):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return module.layers(torch.tensor(rows)).float().numpy()


class Altered(OnnxHalfOnCpu):
    """The original, with its outputs passed through a function."""

    def __init__(self, alter):
        self.alter = alter

    def open(self, network, files, workers):
        def run(_, inputs):
            return {name: self.alter(array) for name, array in network.run(inputs).items()}

        return type("Runs", (Runner,), {"concurrency": 1, "thread_safe": True, "run": run})()


def test_what_is_measured_is_what_bfloat16_does(search):
    search(AutocastOnCpu("bfloat16"))
    module = Net("output")
    exact, lossy = module.layers(torch.tensor(ROWS)).detach().numpy(), in_bfloat16(module, ROWS)
    model = rowcall.load(module, example=ROWS, optimize="fast", min_cosine=0.99, min_agreement=0.9)
    (found,) = only_trial(model).differences
    cosines = (exact * lossy).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(lossy, axis=1)
    assert only_trial(model).rows == 300 and found.largest > 1e-3
    assert found.largest == pytest.approx(np.abs(exact - lossy).max(), rel=0.2)
    assert 1 - found.cosine == pytest.approx(1 - cosines.min(), rel=0.2)
    assert found.agreement == pytest.approx((exact.argmax(1) == lossy.argmax(1)).mean(), abs=0.004)
    assert np.array_equal(answer(model, ROWS), lossy)


@pytest.mark.parametrize(
    ("output", "bounds", "reason"),
    [
        ("embedding", {}, ""),
        ("embedding", {"min_cosine": 0.9999999}, "min_cosine is 0.9999999"),
        ("embedding", {"max_difference": 1e-4}, "max_difference is 0.0001"),
        ("logits", {"min_agreement": 0.95}, ""),
        ("output", {"max_difference": 0.1}, ""),
        ("output", {"max_difference": 1e-4}, "max_difference is 0.0001"),
    ],
)
def test_the_bounds_decide(search, output, bounds, reason):
    search(AutocastOnCpu("bfloat16"))
    trial = only_trial(rowcall.load(Net(output), example=ROWS, optimize="fast", **bounds))
    assert trial.status == ("rejected" if reason else "kept") and reason in trial.reason


@pytest.mark.parametrize(
    ("output", "alter", "reason"),
    [
        ("scores", lambda y: y + np.float32([0.5, 0, 0, 0]), "of 300 labels, and min_agreement is 0.995"),
        ("embedding", lambda y: y + np.float32(0.1), "min_cosine is 0.999"),
        ("y", lambda y: y + np.float32(0.01), ""),
        ("y", lambda y: y + np.float32(0.3), "over 1% of its range"),
        ("y", lambda y: y[:, :2], "has another shape"),
        ("y", lambda y: y * np.float32("nan"), "it ran none of the rows"),
        ("y", lambda y: y + y.max() / 500, "it couples rows"),
    ],
)
def test_the_default_bounds_and_coupling(search, tmp_path, output, alter, reason):
    search(Altered(alter))
    trial = only_trial(rowcall.load(linear(tmp_path, output), example=ROWS, optimize="fast"))
    assert trial.status == ("rejected" if reason else "kept") and reason in trial.reason


def test_rounding_in_16_bits_is_not_taken_for_coupling_later(search, tmp_path):
    search(Altered(lambda y: y * np.float32(1 + 0.02 * (len(y) % 2))))
    model = rowcall.load(linear(tmp_path), example=ROWS, optimize="fast")
    rowcall.predict(model, ROWS, to=tmp_path / "out.csv")
    assert statuses(model) == {"onnxruntime-float16": "kept"} and model.independence == "independent"


@pytest.mark.parametrize("example", [None, ROWS[:199], np.tile(ROWS[:10], (30, 1))])
def test_it_takes_200_different_rows(search, tmp_path, caplog, example):
    tried = search(OnnxHalfOnCpu())
    model = rowcall.load(linear(tmp_path), example=example, optimize="fast")
    assert not tried and "200 different real rows" in caplog.text and "example=" in caplog.text
    assert model.fingerprint == rowcall.load(linear(tmp_path)).fingerprint


def test_each_candidate_has_its_own_fingerprint(search, tmp_path):
    path = linear(tmp_path)
    prints = [rowcall.load(path).fingerprint]
    for candidate, least, most in ((OpenVino("float32"), 0, 1e-5), (OnnxHalfOnCpu(), 1e-4, 2e-2)):
        search(candidate)
        model = rowcall.load(path, example=ROWS, optimize="fast", min_agreement=0.98)
        copy = pickle.loads(pickle.dumps(model))
        assert least <= np.abs(answer(copy, ROWS) - ROWS @ WEIGHTS).max() < most
        assert copy.fingerprint == model.fingerprint and copy.passed_on == 0
        prints.append(model.fingerprint)
    assert len(set(prints)) == 3


def test_a_folder_named_weights_does_not_stop_half_precision(search, tmp_path, monkeypatch):
    search(OnnxHalfOnCpu())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    assert (
        only_trial(rowcall.load(linear(tmp_path, "embedding"), example=ROWS, optimize="fast")).status
        == "kept"
    )


def test_a_namespace_does_not_mix_lossy_answers_with_the_original_s(search, tmp_path):
    search(AutocastOnCpu("bfloat16"))
    module, answers = Net("embedding"), []
    for level in ("fast", "off"):
        cache = rowcall.Cache(tmp_path / "cache", namespace="net")
        with rowcall.Engine(rowcall.load(module, example=ROWS, optimize=level), cache=cache) as engine:
            answers.append(engine.predict(ROWS[:20])["embedding"])
    assert np.abs(answers[0] - answers[1]).max() > 1e-3


def test_a_candidate_that_is_no_faster_is_not_kept(search, tmp_path):
    search(OpenVino("float32"), margin=1e9)
    model = rowcall.load(linear(tmp_path), example=ROWS, optimize="fast")
    assert only_trial(model).outcome.endswith("slower, since it is not clearly faster than the original")
    assert model.fingerprint == rowcall.load(linear(tmp_path)).fingerprint


@pytest.mark.slow
def test_a_crash_is_the_child_s_and_is_not_stored(search, store, tmp_path):
    class Crashes(OnnxHalfOnCpu):
        def build(self, network, batch, folder):
            os.kill(os.getpid(), signal.SIGKILL)

    search(Crashes(), OpenVino("float32"), child=True)
    model = rowcall.load(linear(tmp_path), example=ROWS, optimize="fast")
    assert statuses(model) == {"onnxruntime-float16": "failed", "openvino-float32": "kept"}
    assert "died of signal 9" in model.traits.optimization.trials[0].reason and not store.exists()


@pytest.mark.parametrize("rows", ["N", "1"])
def test_openvino_behind_an_engine_on_several_devices(search, tmp_path, rows):
    search(OpenVino("float32"))
    options = {"device": ["cpu", "cpu"], "independence": "independent"}
    model = rowcall.load(linear(tmp_path, rows=rows), example=ROWS, optimize="fast", **options)
    with rowcall.Engine(model) as engine:
        futures = [engine.submit(row[None]) for row in ROWS]
        got = np.concatenate([future.result()["scores"] for future in futures])
    np.testing.assert_allclose(got, ROWS @ WEIGHTS, atol=1e-5)
    assert [part.passed_on for part in model.parts] == [0, 0]


def test_openvino_does_not_narrow_integers(search, tmp_path):
    search(OpenVino("float32"))
    path = save(tmp_path, "g (int64[N] x) => (int64[N] y) { n = Constant<value_int=1000>() y = Mod(x, n) }")
    model = rowcall.load(path, example=np.arange(300), optimize="fast")
    assert answer(model, [5, 2**24 + 1, 2**40 + 1]).tolist() == [5, 217, 777] and model.passed_on == 2


def test_a_text_model_is_checked_on_the_built_in_sentences(search, tmp_path):
    search(OpenVino("float32"))
    folder = text_folder(tmp_path / "m")
    original, model = rowcall.load(folder), rowcall.load(folder, optimize="fast")
    assert only_trial(model).rows == len(set(sentences.texts())) > 200
    assert only_trial(model).differences[0].cosine > 0.99999 and model.fingerprint != original.fingerprint
    np.testing.assert_allclose(answer(model, ["the cat", "1"]), answer(original, ["the cat", "1"]), atol=1e-6)
    assert network_of(model).passed_on == 0


@pytest.mark.skipif(HAS_BFLOAT16, reason="this CPU has bfloat16")
def test_without_bfloat16_openvino_is_never_run_in_float32_instead(search, tmp_path, caplog, monkeypatch):
    tried = search(*CANDIDATES)
    model = rowcall.load(linear(tmp_path), example=ROWS, optimize="fast")
    assert statuses(model) == {"openvino-bfloat16": "unavailable", "onnxruntime-float16": "unavailable"}
    assert not tried and "has no bfloat16 instructions" in caplog.text
    monkeypatch.setattr(OpenVino, "unavailable", lambda *_: None)
    trial = rowcall.optimize(linear(tmp_path), ROWS).candidates[0]
    assert (trial.status, trial.reason) == ("rejected", "OpenVINO would compute in f32, not in bfloat16")


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16")
def test_openvino_in_bfloat16(search, tmp_path):
    search(*CANDIDATES)
    model = rowcall.load(linear(tmp_path, "embedding"), example=ROWS, optimize="fast")
    assert statuses(model)["openvino-bfloat16"] == "kept"
    assert 1e-4 < np.abs(answer(model, ROWS) - ROWS @ WEIGHTS).max() < 0.2


def test_a_process_that_cannot_run_the_candidate_cannot_load_the_model(search, tmp_path, monkeypatch):
    search(OpenVino("float32"))
    data = pickle.dumps(rowcall.load(linear(tmp_path), example=ROWS, optimize="fast"))
    openvino._core.cache_clear()
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(ModelError, match=r"openvino-float32 cannot run on .* pip install '\.\[openvino\]'"):
        pickle.loads(data)


@pytest.mark.slow
def test_a_search_imports_no_telemetry_and_no_other_extra(tmp_path):
    code = (
        f"import sys, rowcall; rowcall.load({str(linear(tmp_path))!r}, optimize='fast');"
        "print(sorted({n.split('.')[0] for n, m in sys.modules.items() if m}"
        "& {'openvino', 'openvino_telemetry', 'torch', 'sklearn', 'pandas'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['openvino']\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize": "exact", "min_cosine": 0.9}, "min_cosine= is a bound of the level 'fast', got 'exact'"),
        ({"optimize": "fast", "min_agreement": 99}, "min_agreement=: expected a number from 0 to 1, got 99"),
        ({"optimize": "fast", "max_difference": float("nan")}, "expected a number from 0 up"),
    ],
)
def test_wrong_bounds(tmp_path, options, message):
    with pytest.raises(InvalidInput, match=message):
        rowcall.load(linear(tmp_path), **options)


@needs_torch
@pytest.mark.slow
def test_pytorch_in_half_precision_on_a_gpu(search):
    search(*CANDIDATES, child=True)
    module = Net("embedding")
    model = rowcall.load(module, example=ROWS, device="cuda", optimize="fast")
    assert statuses(model)["pytorch-float16"] == "kept"
    with rowcall.Engine(model) as engine:
        got = engine.predict(ROWS)["embedding"]
    assert 1e-5 < np.abs(got - module.layers(torch.tensor(ROWS)).detach().numpy()).max() < 1e-2


@needs_onnx
@pytest.mark.slow
def test_onnx_in_half_precision_on_a_gpu(search, tmp_path):
    search(*CANDIDATES, child=True)
    model = rowcall.load(linear(tmp_path, "embedding"), example=ROWS, device="cuda", optimize="fast")
    assert statuses(model)["onnxruntime-float16"] == "kept"
    assert 1e-4 < np.abs(answer(model, ROWS) - ROWS @ WEIGHTS).max() < 5e-2
