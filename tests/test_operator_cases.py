"""ONNX's own operator cases, through the engine and a server, against the outputs that the cases expect.

A seeded sample of the operators runs by default. `ROWCALL_TEST_ALL=1 pytest -s` runs all, and prints counts.
"""

import ctypes
import os
import random
import re
import tempfile
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http
from onnx.backend.test.case import node
from tritonclient.utils import np_to_triton_dtype

import rowcall
from rowcall.models.model import verdict_of
from tests.operator_cases import MODULES, cases_of
from tests.serving import Running

EVERYTHING = os.environ.get("ROWCALL_TEST_ALL") == "1"
SAMPLED_MODULES, SAMPLED_CASES = 30, 4
# Strings, types that are refused, and operators that mix rows are in every sample.
ALWAYS = [f"{node.__name__}.{name}" for name in ("stringnormalizer", "quantizelinear", "unique", "cumsum")]


def cases():
    chooser = random.Random(9)
    for module in MODULES if EVERYTHING else ALWAYS + chooser.sample(MODULES, SAMPLED_MODULES):
        found = cases_of(module)
        yield from (
            found if EVERYTHING or module in ALWAYS else chooser.sample(found, min(len(found), SAMPLED_CASES))
        )


def named(values, arrays):
    tensors = (
        onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a) for a in arrays
    )
    return {
        v.name: a.astype(object) if a.dtype.kind == "U" else a for v, a in zip(values, tensors, strict=True)
    }


def compare(case, outputs, expected):
    assert list(outputs) == list(expected)
    for name, right in expected.items():
        got = outputs[name]
        assert (got.dtype, got.shape) == (right.dtype, right.shape), name
        if right.dtype.hasobject:
            texts = ([v.decode() if isinstance(v, bytes) else v for v in a.flat] for a in (got, right))
            assert next(texts) == next(texts), name
        elif right.dtype.kind in "biu":
            np.testing.assert_array_equal(got, right, name)
        else:
            np.testing.assert_allclose(
                got.astype(float), right.astype(float), case.rtol, case.atol, True, name
            )


def runtime_passes(case, model, inputs, expected):
    """Values go in and out as bytes, so that the types which NumPy lacks are tried too."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        if all(array.dtype.isbuiltin == 1 for array in (*inputs.values(), *expected.values())):
            outputs = session.run(None, inputs)
        else:
            values = session.run_with_ort_values(None, {name: to_value(a) for name, a in inputs.items()})
            outputs = map(from_value, values)
        compare(case, dict(zip(expected, outputs, strict=True)), expected)
    except Exception:
        return False
    return True


def to_value(array):
    tensor = onnx.numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def from_value(value):
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return onnx.numpy_helper.to_array(
        onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data)
    )


def with_free_rows(model):
    """The cases fix every length, so rowcall would never split one. With axis 0 free, it has to judge."""
    freed = onnx.ModelProto()
    freed.CopyFrom(model)
    for value in (*freed.graph.input, *freed.graph.output):
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.Clear()
    return freed


def ask(package, client, inputs, **encoding):
    tensors = [package.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)) for n, a in inputs.items()]
    for tensor, array in zip(tensors, inputs.values(), strict=True):
        tensor.set_data_from_numpy(array, **encoding)
    return partial(client.infer, "m", tensors)


def served_answers(server, inputs, names):
    with closing(tritonclient.http.InferenceServerClient(server.address)) as client:
        for binary in (True, False):
            wanted = [tritonclient.http.InferRequestedOutput(name, binary) for name in names]
            result = ask(tritonclient.http, client, inputs, binary_data=binary)(outputs=wanted)
            yield {name: result.as_numpy(name) for name in names}
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        result = ask(tritonclient.grpc, client, inputs)()
        yield {name: result.as_numpy(name) for name in names}


def through_rowcall(case, model, inputs, expected, folder):
    """Raises on a wrong answer or a failure. Returns what became of the model."""
    onnx.save(model, path := folder / "model.onnx")
    try:
        engine = rowcall.Engine(path, max_batch=2, cache=rowcall.Cache(folder / "cache", max_bytes=1 << 26))
    except rowcall.ModelError as error:
        refusal = re.search(
            r"expected a tensor of numbers, bools or strings, got tensor\((\w+)\)", str(error)
        )
        assert refusal, error
        return "refused by type"
    with engine:
        try:
            first = engine.predict(inputs)
        except rowcall.InvalidInput as error:
            if model is case.model or not re.search("the same number of rows.*='coupled'", str(error)):
                raise
            with rowcall.Engine(rowcall.load(path, independence="coupled")) as whole:
                compare(case, whole.predict(inputs), expected)
            return "refused for unequal rows, and right as the message advises"
        compare(case, first, expected)
        compare(case, engine.predict(inputs), expected)
        verdict, stats = verdict_of(engine.replicas[0]), engine.stats()
        assert verdict.random or stats.cache_hits >= stats.rows / 2
    server = Running(path, grpc=True, max_batch=2)
    try:
        for outputs in served_answers(server, inputs, list(expected)):
            compare(case, outputs, expected)
    finally:
        server.stop()
    return "right, in batches" if verdict.independent else "right, whole"


@pytest.mark.timeout(3600 if EVERYTHING else 180)
def test_each_case_gives_its_result_or_a_refusal_of_its_type(tmp_path):
    counts, wrong = {"as published": Counter(), "with a free row axis": Counter()}, []
    for case in cases():
        graph = case.model.graph
        counts["as published"]["cases"] += 1
        if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            continue
        counts["as published"]["of tensors"] += 1
        [(inputs, expected)] = case.data_sets
        inputs, expected = named(graph.input, inputs), named(graph.output, expected)
        for (form, count), model in zip(
            counts.items(), (case.model, with_free_rows(case.model)), strict=True
        ):
            if not runtime_passes(case, model, inputs, expected):
                break
            count["passed by ONNX Runtime"] += 1
            with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
                try:
                    count[through_rowcall(case, model, inputs, expected, Path(folder))] += 1
                except Exception as error:
                    count["wrong or failed"] += 1
                    wrong.append(
                        f"{case.name} {form}: {type(error).__name__} {' '.join(str(error).split())[:250]}"
                    )
    for form, count in counts.items():
        print(f"\n{form}: {dict(count)}")
    assert not wrong, "\n".join(wrong)
    assert all(
        counts["with a free row axis"][end]
        for end in ("right, in batches", "right, whole", "refused by type")
    )
