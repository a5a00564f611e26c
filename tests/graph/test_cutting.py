import numpy as np
import onnx
import onnx_ir as ir
import pytest

from rowcall import InvalidInput
from rowcall.graph import Device, cut, place, placement
from tests.graph.harness import TWICE, assert_stages_equal, plain, random_graph, with_functions
from tests.graphs import parse

X = {"x": np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)}


def edges(stages):
    graphs = [plain(stage).graph for stage in stages]
    return [tuple(" ".join(v.name for v in side) for side in (g.input, g.output)) for g in graphs]


def with_weights(text, **shapes):
    proto, random = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def layers():
    text = """g (float[N,4] x) => (float[N,4] y) { a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2) d = Relu(c)
        e = MatMul(d, w3) f = Relu(e) y = MatMul(f, w4) }"""
    return with_weights(text, w1=(4, 16), w2=(16, 16), w3=(16, 16), w4=(16, 4))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_give_the_same_answers_in_stages(seed):
    proto, inputs = random_graph(seed)
    model = ir.from_proto(proto)
    before = ir.to_proto(model)
    for stages in (cut(model, 2 + seed % 5), cut(model, at=["t4", "t1"])):
        assert_stages_equal(stages, proto, inputs)
    assert ir.to_proto(model) == before


def test_stages_are_marked_and_hold_only_their_own_weights():
    stages = cut(ir.from_proto(layers()), 2)
    assert [[node.op_type for node in stage.graph] for stage in stages] == [
        ["Declare", "MatMul", "Relu", "MatMul", "Relu", "Export"],
        ["Declare", "MatMul", "Relu", "MatMul", "Export"],
    ]
    assert [list(stage.graph.initializers) for stage in stages] == [["w1", "w2"], ["w3", "w4"]]
    for stage in stages:
        onnx.checker.check_model(plain(stage), full_check=True)
    assert [type(stage) for stage in cut(ir.from_proto(layers()).graph, 2)] == [ir.Graph, ir.Graph]


def test_times_move_the_cut():
    assert edges(cut(ir.from_proto(layers()), 2, seconds={"a": 3, "c": 1, "e": 1, "y": 1}))[0] == ("x", "b")


def test_a_skip_goes_straight_to_its_reader_and_an_early_output_leaves_early():
    proto = with_weights(
        """g (float[N,4] x, float[N] idle) => (float[N,4] y, float[N,4] early) { a = MatMul(x, w)
        early = Neg(a) b = Sin(early) c = Cos(b) d = Add(c, a) e = MatMul(d, w) y = Add(e, x) }""",
        w=(4, 4),
    )
    stages = cut(ir.from_proto(proto), at=["c", "early", "b"])
    assert edges(stages) == [("x idle", "early a"), ("early", "b"), ("b", "c"), ("x c a", "y")]
    assert [list(stage.graph.initializers) for stage in stages] == [["w"], [], [], ["w"]]
    assert_stages_equal(stages, proto, X | {"idle": np.zeros(3, np.float32)})


def test_outputs_that_no_node_computes_from_the_inputs():
    proto = parse("""g (float[N,4] x) => (float[N,4] y, float[N,4] x, float k, float minus) <float k = {2}>
        { minus = Neg(k) a = Mul(x, minus) y = Sin(a) }""")
    assert_stages_equal(cut(ir.from_proto(proto), 2), proto, X)


def test_random_values_are_drawn_once():
    proto = parse("""g (float[3,4] x) => (float[3,4] y)
        { r = RandomNormal<shape=[3,4]>() a = Add(x, r) b = Identity(a) y = Sub(b, r) }""")
    assert edges(cut(ir.from_proto(proto), at="a")) == [("x", "r a"), ("a r", "y")]


def test_a_stage_has_only_the_functions_that_it_calls():
    proto = with_functions(f"""g (float[N,4] x) => (float[N,4] y) {{ a = local.Four(x) y = Sin(a) }} {TWICE}
        <domain: "local", opset_import: ["local": 1]>
        Four (a) => (c) {{ b = local.Twice(a) c = local.Twice(b) }}""")
    stages = cut(ir.from_proto(proto), 2)
    assert [len(stage.functions) for stage in stages] == [2, 0]
    assert_stages_equal(stages, proto, X)


def test_an_unknown_rank_stays_unknown_and_an_examples_size_is_not_declared():
    proto = parse("""g (float[N,4] x, int64[K] shape) => (float[] y) <float[1,4] a>
        { a = Sin(x) b = Reshape(a, shape) y = Cos(b) }""")
    stages = cut(ir.from_proto(proto), 3)
    assert not plain(stages[2]).graph.input[0].type.tensor_type.HasField("shape")
    for shape in ([12], [2, 3, 2]):
        assert_stages_equal(stages, proto, X | {"shape": np.array(shape)})


@pytest.mark.parametrize(
    ("middle", "allowed"),
    [
        ("s = Shape(a) f = Flatten<axis=0>(a) g = Sin(f) z = ConstantOfShape(s) b = Reshape(g, s)", "a b"),
        ("s = SequenceConstruct(a) t = SequenceInsert(s, a) b = ConcatFromSequence<axis=0>(t)", "a b"),
        ("m = ReduceMean(a) c = Sub(a, m) p = Mul(c, c) v = ReduceMean(p) s = Sqrt(v) b = Div(c, s)", "a b"),
        ("q = QuantizeLinear(a, k) s = Identity(q) b = DequantizeLinear(s, k)", "q s"),
        ("p = Concat<axis=1>(a, a, a, a, a, a, a, a) q = Sin(p) b = ReduceMax(q)", "a b"),
    ],
    ids=["shapes", "sequences", "a norm", "quantisation", "a wide tensor"],
)
def test_automatic_cuts_avoid(middle, allowed):
    text = f"""g (float[N,64] x) => (float[] y) <float k = {{2}}>
        {{ a = MatMul(x, w) {middle} y = MatMul(b, v2) }}"""
    first, _ = edges(cut(ir.from_proto(with_weights(text, w=(64, 64), v2=(64, 64))), 2))
    assert first[1] in allowed.split()


def test_inferred_types_are_not_forced_on_the_runtime():
    """ONNX says that an old Dropout's mask is a float, and the runtime that it is a bool."""
    proto = parse("g (float[N,4] x) => (float[N,4] y) { a, mask = Dropout(x) y = Sin(a) }")
    proto.opset_import[0].version = 9
    assert_stages_equal(cut(ir.from_proto(proto), 2), proto, X)


def test_a_chain_of_3000_nodes_in_any_order():
    nodes = [f"t{n + 1} = Mul(t{n}, k)" if n % 2 else f"t{n + 1} = Sin(t{n})" for n in range(3000)]
    proto = parse(
        f"g (float[N,4] t0) => (float[N,4] t3000) <float k = {{1.1}}> {{ {' '.join(reversed(nodes))} }}"
    )
    stages = cut(ir.from_proto(proto), 4)
    assert [outputs for _, outputs in edges(stages)] == ["t750", "t1500", "t2250", "t3000"]
    assert_stages_equal(stages, proto, {"t0": X["x"]})


def test_placed_edges_are_cut_between_their_devices():
    model = ir.from_proto(layers())
    place(model, {"x": "cuda:1", "y": 1337})
    stages = cut(model)
    gpu, vendor = Device("cuda", 1), Device(1337)
    assert list(map(placement, stages)) == [{"x": gpu, "d": gpu}, {"d": vendor, "y": vendor}]
    assert_stages_equal(stages, layers(), X)
    for stages in (cut(model, 3), cut(model, at=["b", "f"])):
        assert (len(stages), placement(stages[0])["x"], placement(stages[-1])["y"]) == (3, gpu, vendor)
    with pytest.raises(InvalidInput, match="at least 2"):
        cut(model, 1)
    place(model, {"x": 1337})
    assert list(map(placement, cut(model))) == [{"x": vendor, "y": vendor}]


def test_edges_that_meet_in_one_node_still_get_their_own_devices():
    proto = parse("g (float[N,4] x, float[N,4] u) => (float[N,4] y) { y = Sub(x, u) }")
    model = ir.from_proto(proto)
    place(model, {"x": "a", "u": "b", "y": "c"})
    stages = cut(model)
    assert [placement(stage)[name].kind for stage, name in zip(stages, "xuy", strict=True)] == ["a", "b", "c"]
    assert_stages_equal(stages, proto, X | {"u": X["x"] * 3})


@pytest.mark.parametrize("seed", range(12))
def test_randomly_placed_edges_end_up_on_their_devices(seed):
    proto, inputs = random_graph(seed)
    model, random = ir.from_proto(proto), np.random.default_rng(seed)
    devices = {v.name: Device(int(random.integers(3))) for v in (*proto.graph.input, *proto.graph.output)}
    place(model, devices)
    stages = cut(model)
    assert all(len(set(placement(stage).values())) == 1 for stage in stages)
    first_seen = {name: device for stage in reversed(stages) for name, device in placement(stage).items()}
    assert {name: first_seen[name] for name in devices} == devices
    assert_stages_equal(stages, proto, inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "expected a number of stages"),
        ({"stages": 2, "at": "b"}, "got both"),
        ({"stages": 0}, "from 1 up"),
        ({"stages": 8}, "at most 7"),
        ({"at": ["b", "w11", "nothing"]}, "'w11', 'nothing'.*nearest names are 'w1'"),
        ({"at": "x"}, "an input"),
        ({"at": "w1"}, "a constant"),
        ({"at": "y"}, "nothing is left"),
    ],
)
def test_a_cut_that_cannot_be_made_says_why(options, message):
    with pytest.raises(InvalidInput, match=message):
        cut(ir.from_proto(layers()), **options)


@pytest.mark.parametrize(
    ("body", "message"), [("a = Neg(y) y = Add(x, a)", "cycle"), ("y = Add(x, a)", "'a'")]
)
def test_a_broken_graph_is_refused(body, message):
    with pytest.raises(InvalidInput, match=message):
        cut(ir.from_proto(parse(f"g (float[N] x) => (float[N] y) {{ {body} }}")), 1)
