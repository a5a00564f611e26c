"""Small networks, and lossy candidates that run on any CPU."""

import numpy as np
import onnx

from rowcall.optimizers.candidates.onnx_half import OnnxHalf
from rowcall.optimizers.candidates.pytorch_half import PytorchHalf
from tests.graphs import parse, save

ROWS = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(8, 4)).astype(np.float32)


class AutocastOnCpu(PytorchHalf):
    def unavailable(self, network):
        return None


class OnnxHalfOnCpu(OnnxHalf):
    def unavailable(self, network):
        return None


def linear(folder, output="scores", rows="N"):
    """`ROWS @ WEIGHTS`, as an ONNX file."""
    model = parse(f"g (float[{rows},8] x) => (float[{rows},4] {output}) {{ {output} = MatMul(x, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return save(folder, model)


def answer(model, rows):
    """The first output."""
    return next(iter(model.run(model.signature.check(rows)).values()))


def statuses(model):
    return {trial.candidate: trial.status for trial in model.traits.optimization.trials}


def only_trial(model):
    (trial,) = model.traits.optimization.trials
    return trial
