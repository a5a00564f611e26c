"""The serving workloads: a model, its rows, and each peer's best settings."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

from bench import WORK


@dataclass(frozen=True)
class Workload:
    model: Callable[[], Path]
    rows: Callable[[np.random.Generator, int], dict]
    connections: int
    mosec: tuple[int, int]  # batch size and wait in ms; a batch of 1 is no batching
    triton: tuple[int, int]

    @property
    def sweep(self):
        """The settings to try on the machine at hand: those above, and larger batches."""
        larger = (min(self.connections, 2 * max(self.mosec[0], self.triton[0])), 2)
        return list(dict.fromkeys([self.mosec, self.triton, *[larger] * (self.connections > 1)]))


def session(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def save(name, nodes, shape_in, shape_out, weights=()):
    ends = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", *s])]
        for n, s in (("x", shape_in), ("y", shape_out))
    ]
    model = helper.make_model(
        helper.make_graph(nodes, name, *ends, weights),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    path = WORK / f"{name}.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def mlp(name, *widths, seed=0):
    random, nodes, weights, value = np.random.default_rng(seed), [], [], "x"
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        for kind, shape in (("w", (fan_in, fan_out)), ("b", (fan_out,))):
            array = random.normal(0, fan_in**-0.5, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(array, f"{kind}{layer}"))
        last = layer == len(widths) - 2
        nodes.append(
            helper.make_node("Gemm", [value, f"w{layer}", f"b{layer}"], ["y" if last else f"z{layer}"])
        )
        if not last:
            nodes.append(helper.make_node("Relu", [f"z{layer}"], [value := f"a{layer}"]))
    return save(name, nodes, widths[:1], widths[-1:], weights)


def tiny():
    return mlp("tiny", 64, 128, 10)


def image():
    return save("image", [helper.make_node("GlobalAveragePool", ["x"], ["y"])], (3, 224, 224), (3, 1, 1))


def minilm():
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def floats(*shape):
    return lambda random, rows: {"x": random.standard_normal((rows, *shape), dtype=np.float32)}


def tokens(random, rows):
    ids = random.integers(1000, 30_000, (rows, 32))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


WORKLOADS = {
    "tiny": Workload(tiny, floats(64), 64, (16, 1), (32, 2)),
    "single": Workload(tiny, floats(64), 1, (1, 0), (1, 0)),
    "mlp": Workload(lambda: mlp("mlp", 784, 1024, 1024, 10), floats(784), 64, (32, 2), (32, 2)),
    "image": Workload(image, floats(3, 224, 224), 8, (1, 0), (1, 0)),
    "minilm": Workload(minilm, tokens, 16, (8, 5), (8, 5)),
}
