import numpy as np
import onnx
import onnx_ir as ir
import pytest

from rowcall import InvalidInput
from rowcall.graph import Device, cut, mark_edges, place, placement, unmark_edges
from tests.graphs import parse


def built(steps, inputs, outputs):
    """Nodes of an unknown type. A name that is written again stands for a new value."""
    values = {name: ir.val(name) for name in inputs}
    fed, nodes = [values[name] for name in inputs], []
    for reads, name in steps:
        nodes.append(ir.Node("vendor", "Fake", [values[read] for read in reads], outputs=[ir.val(name)]))
        values[name] = nodes[-1].outputs[0]
    made = [values[name] for name in outputs]
    return ir.Graph(fed, made, nodes=nodes, opset_imports={"": 18, "vendor": 1}, name="g")


def three():
    return built([("X", "Y"), ("Y", "Z"), ("ZX", "W")], "X", "YW")


def through_a_file(graph, folder):
    ir.save(graph if isinstance(graph, ir.Model) else ir.Model(graph, ir_version=10), folder / "m.onnx")
    return ir.load(folder / "m.onnx")


def text(graph):
    return str(ir.to_proto(graph))


def test_marking_turns_edges_into_nodes_and_unmarking_restores_them():
    graph = three()
    before = text(graph)
    for _ in range(2):
        mark_edges(graph)
        assert [node.op_type for node in graph] == ["Declare", *["Fake"] * 3, "Export", "Export"]
        assert not graph.inputs and not graph.outputs
    for _ in range(2):
        unmark_edges(graph)
        assert text(graph) == before


def test_edges_keep_their_order_and_types_through_a_file_and_a_sort(tmp_path):
    proto = parse("""g (float[N,2] b, int64[3] unused, float[2] w, float[N,2] a) =>
        (float[N,2] z, float[N,2] y, float[N,2] a) <float[2] w = {1, 2}> { y = Add(a, w) z = Mul(y, b) }""")
    model = ir.from_proto(proto)
    mark_edges(model)
    onnx.checker.check_model(ir.to_proto(model))
    model = through_a_file(model, tmp_path)
    model.graph.extend(list(reversed(model.graph)))
    model.graph.sort()
    unmark_edges(model)
    after = ir.to_proto(model)
    assert (after.graph.input, after.graph.output) == (proto.graph.input, proto.graph.output)
    assert after.opset_import == proto.opset_import


@pytest.mark.parametrize(
    ("given", "device"),
    [
        ("cpu", Device("cpu")),
        ("cuda:1", Device("cuda", 1)),
        ("cuda:0", Device("cuda", 0)),
        (1337, Device(1337)),
        (Device("cuda", np.int64(1)), Device("cuda", 1)),
        ("http://127.0.0.1:1/v2/models/m", Device("remote", host="http://127.0.0.1:1/v2/models/m")),
        (Device(1337, 2, "rack-4"), Device(1337, 2, "rack-4")),
    ],
)
def test_any_device_can_be_placed_and_survives_a_file(given, device, tmp_path):
    graph = three()
    assert placement(graph) == {}
    place(graph, {"X": Device("old", 7, "elsewhere"), "Y": "cpu"})
    place(graph, {"X": given})
    assert len(graph) == 6
    assert placement(graph) == placement(through_a_file(graph, tmp_path)) == {"X": device, "Y": Device()}


def test_a_name_on_both_sides_marks_both(tmp_path):
    graph = built([("X", "Y"), ("Y", "X")], "X", "X")
    place(graph, {"X": 1337})
    assert [node.attributes["device_kind"].value for node in (graph[0], graph[-1])] == [1337, 1337]
    model = through_a_file(graph, tmp_path)
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert placement(model) == {"X": Device(1337)}
    unmark_edges(model)
    (fed,), (made,) = model.graph.inputs, model.graph.outputs
    assert (fed.name, made.name) == ("X", "X")
    assert model.graph[0].inputs[0] is fed and made.producer() is model.graph[1]


def test_an_inner_name_that_is_written_twice_is_restored(tmp_path):
    graph = built([("X", "Y"), ("Y", "X"), ("X", "X_1"), (["X_1"], "Y")], "X", "Y")
    mark_edges(graph)
    model = through_a_file(graph, tmp_path)
    onnx.checker.check_model(tmp_path / "m.onnx")
    unmark_edges(model)
    assert [node.outputs[0].name for node in model.graph] == ["Y", "X", "X_1", "Y"]


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs", "devices", "message"),
    [
        (
            "X",
            "Z",
            {"X": "cpu", "Y": "cpu", "Q": "cpu"},
            "cannot place 'Y', 'Q': the graph's edges are 'X', 'Z'",
        ),
        ("XX", "Z", {"X": "cpu"}, "ambiguous: the graph's inputs list 'X'"),
        ("X", "ZZ", {"Z": "cpu"}, "ambiguous: the graph's outputs list 'Z'"),
        ("X", "Z", {"X": "cpu", "Z": "no such:thing"}, "expected a device"),
        ("X", "Z", {"X": "cpu", "Z": 1 << 70}, "whose kind is text or a 64-bit integer"),
    ],
)
def test_after_an_error_the_graph_is_unchanged(inputs, outputs, devices, message, marked):
    graph = built([("X", "Y"), ("Y", "Z")], inputs, outputs)
    if marked:
        mark_edges(graph)
    before = text(graph)
    with pytest.raises(InvalidInput, match=message):
        place(graph, devices)
    assert text(graph) == before


def test_a_proto_is_refused_with_the_way_to_a_graph():
    with pytest.raises(InvalidInput, match=r"onnx_ir\.load.*ModelProto"):
        mark_edges(onnx.ModelProto())


def edges(stage):
    unmark_edges(stage)
    return ["".join(value.name for value in side) for side in (stage.inputs, stage.outputs)]


def test_operators_of_unknown_type_and_names_written_twice_can_be_cut():
    assert [edges(stage) for stage in cut(three(), at="Y")] == [["X", "Y"], ["XY", "W"]]
    both = built([("X", "Y"), ("Y", "X")], "X", "X")
    assert [edges(stage) for stage in cut(both, 2)] == [["X", "Y"], ["Y", "X"]]
