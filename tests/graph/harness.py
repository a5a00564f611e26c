"""Seeded random graphs, and stages chained by hand on plain ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from rowcall.graph import unmark_edges
from tests.graphs import parse

TWICE = '<domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }'


def with_functions(text):
    proto = parse(text)
    proto.opset_import.add(domain="local", version=1)
    return proto


def run(proto, tensors):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    outputs = session.run(None, {value.name: tensors[value.name] for value in session.get_inputs()})
    return dict(zip([value.name for value in session.get_outputs()], outputs, strict=True))


def plain(stage):
    copy = stage.clone()
    unmark_edges(copy)
    return ir.to_proto(copy)


def assert_same(got, expected):
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        if array.dtype.kind == "f":
            tolerance = 2e-3 if array.itemsize == 2 else 1e-5
            np.testing.assert_allclose(got[name], array, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], array, name)


def assert_stages_equal(stages, proto, inputs):
    tensors = dict(inputs)
    for stage in stages:
        tensors |= run(plain(stage), tensors)
    assert_same(tensors, run(proto, inputs))


def random_graph(seed):
    """Skips, shared weights, early outputs, dead nodes, captures, functions, shape tensors and transposes."""
    random = np.random.default_rng(seed)
    names, lines = ["x", "u"], []
    for number in range(random.integers(8, 24)):
        a, b, y, w = names[-1], random.choice(names), f"t{number}", f"w{random.integers(3)}"
        forms = [
            f"{y} = Tanh({a})",
            f"{y} = Add({a}, {b})",
            f"{y} = MatMul({a}, {w})",
            f"{y} = local.Twice({a})",
            f"{y}dead = Neg({a}) {y} = Sub({a}, {b})",
            f"{y}k = Transpose({w}) {y} = MatMul({a}, {y}k)",
            f"{y}s = Shape({b}) {y}f = Flatten<axis=0>({a}) {y} = Reshape({y}f, {y}s)",
            f"{y}t = Transpose({a}) {y}u = Sin({y}t) {y} = Transpose({y}u)",
            f"{y}l, {y}r = Split<axis=1, num_outputs=2>({a}) {y} = Concat<axis=1>({y}r, {y}l)",
            f"""{y} = If(yes) <then_branch = a () => (float[N,4] {y}a) {{ {y}a = Mul({a}, {b}) }},
                else_branch = b () => (float[N,4] {y}b) {{ {y}b = MatMul({b}, {w}) }}>""",
            f"""{y} = Loop(trips, yes, {a}) <body = c (int64 i, bool go, float[N,4] {y}v) =>
                (bool {y}c, float[N,4] {y}w) {{ {y}c = Identity(go) {y}w = Max({y}v, {b}) }}>""",
        ]
        if seed % 4 == 0:
            forms.append(f"{y}m = ReduceMean({b}, first) {y} = Sub({a}, {y}m)")
        lines.append(forms[random.integers(len(forms))])
        names.append(y)
    outputs = dict.fromkeys([names[-1], *random.choice(names[2:], 2)])
    proto = with_functions(
        f"g (float[N,4] x, float[N,4] u) => ({', '.join(f'float[N,4] {name}' for name in outputs)})"
        f"<bool yes = {{{seed % 2}}}, int64 trips = {{2}}, int64[1] first = {{0}}>"
        f"{{ {' '.join(lines)} }} {TWICE}"
    )
    for number in range(3):
        weight = random.normal(0, 0.5, (4, 4)).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{number}"))
    return proto, {name: random.normal(0, 1, (5, 4)).astype(np.float32) for name in "xu"}
