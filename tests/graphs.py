"""Small ONNX models from ONNX's text syntax, and plain ONNX Runtime as the reference."""

import os

import onnx
import onnxruntime
import pytest


def parse(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>\n' + text)


def save(folder, model, name="model.onnx"):
    onnx.save(parse(model) if isinstance(model, str) else model, folder / name)
    return folder / name


def reference(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def times(factor):
    return f"g (float[N,2] x) => (float[N,2] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"


def to_onnx(*arguments, **options):
    """skl2onnx may not import under the newest scikit-learn, which `make test-latest` installs."""
    if not os.environ.get("CI"):
        pytest.importorskip("skl2onnx", exc_type=ImportError)
    from skl2onnx import to_onnx

    return to_onnx(*arguments, **options)
