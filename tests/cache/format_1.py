"""The requests whose results are in format_1_folder: a graph, text under a namespace, and a coupled model."""

from pathlib import Path

import numpy as np

import rowcall


def ask_everything(folder):
    """Checks every answer, and returns the number of rows that had to be computed."""
    text = {"text": np.array([["é", ""], ["a" * 99, "\0"]], object), "raw": np.array([b"\xff", b""], object)}
    total = rowcall.load(lambda x: x.sum(), example=[1.0, 2.0])
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    cases = [
        (Path(__file__).parent / "format_1.onnx", None, {"x": x}, {"y": 2 * x}),
        (rowcall.load(lambda inputs: inputs, example=text), "text", text, text),
        (total, "total", {"x": [1.0, 2.0]}, {"output": 3.0}),
    ]
    computed = 0
    for model, namespace, inputs, expected in cases:
        with rowcall.Engine(
            model, cache=rowcall.Cache(folder, max_bytes=1 << 20, namespace=namespace)
        ) as engine:
            np.testing.assert_equal(engine.predict(inputs), expected)
            computed += engine.stats().rows_computed
    return computed
