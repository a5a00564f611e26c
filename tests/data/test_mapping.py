import pickle
import re
import shlex
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowcall.data.batch import Batch
from rowcall.data.columns import to_numpy
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.to_numpy import fitted
from rowcall.errors import InvalidInput, with_flags
from rowcall.tensors import Signature, TensorSpec

FLOATS = pa.list_(pa.float32())


def model(**inputs):
    return Signature(
        [TensorSpec(name, *spec) for name, spec in inputs.items()], [TensorSpec("y", "f4", None)]
    )


def schema(numbers, **others):
    return pa.schema([*((name, pa.float64()) for name in numbers.split()), *others.items()])


def feed(columns, signature, **options):
    rows = pa.record_batch(columns)
    mapping = pickle.loads(pickle.dumps(ColumnMap(rows.schema, signature, **options)))
    return mapping.feed(Batch(rows, "f"), labels=True)


THREE = model(x=("f4", [None, 3]))


@pytest.mark.parametrize(
    ("columns", "options", "expected", "kept"),
    [
        (schema("c a b", name=pa.string()), {}, "c a b", "name"),
        (schema("a y b c"), {"label": "Y"}, "a b c", "y"),
        (schema("x y z"), {}, "x y z", ""),
        (schema("paid grid class"), {}, "paid grid class", ""),
        (schema("user_id item_id shopId"), {}, "user_id item_id shopId", ""),
        (schema("VendorID km ZoneID", day=pa.string()), {}, "VendorID km ZoneID", "day"),
        (schema("id a b"), {"inputs": "id:b"}, "id a b", ""),
        (schema("a b c shop_id"), {"by": "shop_id"}, "a b c", "shop_id"),
        (schema("a b c", X=FLOATS), {}, "X", "a b c"),
        (schema("id", pixels=FLOATS), {}, "pixels", "id"),
        (schema("a b c shop"), {"by": "shop"}, "a b c", "shop"),
        (schema("a b c"), {"by": "c"}, "a b c", ""),
        (schema("id a b c"), {"inputs": {"x": "c, a,b"}}, "c a b", "id"),
        (schema("id a b c"), {"inputs": {"x": ["c", "a", "b"]}, "keep": []}, "c a b", ""),
        (schema("id a b c d"), {"inputs": "a:c", "keep": "d,a"}, "a b c", "d a"),
        (schema("id p9 p10 p11"), {"inputs": "p*"}, "p9 p10 p11", "id"),
        (schema("a,b t:0 c*  cd"), {"inputs": ["a,b", "t:0", "c*"]}, "a,b t:0 c*", "cd"),
    ],
)
def test_columns_are_chosen_from_the_schema(columns, options, expected, kept):
    mapping = ColumnMap(columns, THREE, **options)
    assert mapping.inputs == {"x": tuple(expected.split())}
    assert mapping.kept.names == kept.split()


def test_only_the_columns_that_have_a_role_are_read():
    assert ColumnMap(schema("id y note", x=FLOATS), THREE, label="y", keep=[]).columns == ["y", "x"]


@pytest.mark.parametrize(
    ("columns", "signature", "options", "message"),
    [
        (schema("a b c", sex=pa.string(), year=pa.int64()), THREE, {}, "inputs={'x': 'a,b,c'}"),
        (schema("id a b"), THREE, {}, "'id' looks like an identifier.*inputs="),
        (schema("a PassengerId b"), THREE, {}, "'PassengerId' looks like an identifier"),
        (schema("a b Label"), THREE, {}, "'Label' looks like an identifier or a label"),
        (schema("row_id", plan=pa.string()), model(x=("f4", [None])), {}, "'row_id' looks like"),
        (schema("a b"), THREE, {}, "2 numeric columns.*'a', 'b'"),
        (schema("a b c", v=FLOATS), THREE, {}, r"\['a', 'b', 'c'\] or \['v'\]"),
        (schema("", x=pa.list_(pa.float32(), 4)), THREE, {}, "a row has 4 values"),
        (schema("a b c"), THREE, {"inputs": "a,b"}, "a row has 2 values"),
        (schema("a b c"), THREE, {"inputs": "a,b,d"}, "no column matches 'd'"),
        (schema("a b c"), THREE, {"inputs": {"z": "a"}}, "no input 'z', only 'x'"),
        (schema("a b c"), THREE, {"inputs": "*", "label": "c"}, "includes the label 'c'"),
        (schema("a b c"), THREE, {"label": "y"}, "label=: no column matches 'y'"),
        (schema("Ab aB c"), THREE, {"label": "ab"}, "'Ab', 'aB'"),
        (schema("a b", t=pa.date32()), THREE, {"inputs": "*"}, "'t' holds date32"),
        (schema("a c"), model(a=("f4", [None]), b=("f4", [None])), {}, "input b: .*no column has its name"),
        (schema("c"), model(a=("f4", [None]), b=("f4", [None])), {}, "input a: .*Also absent: 'b'"),
        (schema("", s=pa.string(), t=pa.string()), model(text=(str, [None])), {}, "2 text columns"),
    ],
)
def test_a_mapping_that_is_unclear_or_wrong_fails_before_any_row(columns, signature, options, message):
    with pytest.raises(InvalidInput, match=message):
        ColumnMap(columns, signature, **options)


@pytest.mark.parametrize("count", [3, 784])
def test_the_option_that_an_error_shows_works(count):
    names = [f"pixel {i}" for i in range(count)]
    columns, signature = pa.schema((n, pa.uint8()) for n in ["id", *names]), model(x=("f4", [None, count]))
    with pytest.raises(InvalidInput) as caught:
        ColumnMap(columns, signature)
    assert len(str(caught.value)) < 600
    (option,) = shlex.split(re.search(r"--input ('.*?')", with_flags(caught.value))[1])
    assert ColumnMap(columns, signature, inputs=dict([option.split("=")])).inputs == {"x": tuple(names)}


@pytest.mark.parametrize("kind", [FLOATS, pa.large_list(pa.float32()), pa.list_(pa.float32(), 4)])
def test_a_sliced_list_column_is_reshaped_without_a_copy(kind):
    values = np.arange(20, dtype=np.float32).reshape(5, 4)
    column = pa.array(values.tolist(), kind)
    (group,) = feed({"x": column[2:4]}, model(x=("f4", [None, 1, 2, 2]))).groups
    np.testing.assert_array_equal(group.inputs["x"], values[2:4].reshape(2, 1, 2, 2))
    assert np.shares_memory(group.inputs["x"], column.values.to_numpy())
    assert not group.inputs["x"].flags.writeable


def test_other_arrow_types():
    images = np.arange(12, dtype=np.float32).reshape(2, 3, 2).swapaxes(1, 2)
    columns = {
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        "price": [Decimal("0.10"), Decimal("2.50")],
        "flag": [True, False],
        "word": pa.array(["a\0", "b"]).dictionary_encode(),
    }
    signature = model(image=("f4", None), price=("f8", [None]), flag=("i8", [None, 1]), word=(bytes, [None]))
    (group,) = feed(columns, signature).groups
    assert {name: array.tolist() for name, array in signature.check(group.inputs).items()} == {
        "image": images.tolist(),
        "price": [0.1, 2.5],
        "flag": [[1], [0]],
        "word": [b"a\0", b"b"],
    }


@pytest.mark.parametrize(
    ("shape", "target", "expected"),
    [
        ((), (1,), (1,)),
        ((), (None,), (1,)),
        ((1,), (), ()),
        ((784,), (1, 28, 28), (1, 28, 28)),
        ((28, 28), (784,), (784,)),
        ((28, 28), (1, None, None), (1, 28, 28)),
        ((12,), (None, 4), (3, 4)),
        ((0,), (None,), (0,)),
        ((13,), (None, 4), None),
        ((12,), (None, None), None),
        ((28, 28, 3), (3, 28, 28), None),
    ],
)
def test_rows_are_reshaped_only_where_there_is_one_way(shape, target, expected):
    assert fitted(shape, target) == expected


def test_each_kind_of_bad_row_fails_alone():
    rows = [[1, 2], None, [1, None], [1, 2, 3], [256, 0], [1.5, 0], [3, 4], [5, 6]]
    result = feed({"x": rows, "y": [0, 0, 0, 0, 0, 0, 1, None]}, model(x=("u1", [None, 2])), label="y")
    (group,) = result.groups
    assert (group.rows.tolist(), group.labels.tolist()) == ([0, 6], [0, 1])
    assert group.inputs["x"].tolist() == [[1, 2], [3, 4]]
    assert {row: str(error) for row, error in result.errors.items()} == {
        1: "f, row 2, column 'x': expected a value, got none",
        2: "f, row 3, column 'x': expected a value, got none",
        3: "f, row 4, column 'x': expected a row of shape [2], got [3]",
        4: "f, row 5, column 'x': expected uint8, got the float64 value 256.0",
        5: "f, row 6, column 'x': expected uint8, got the float64 value 1.5",
        7: "f, row 8, column 'y': expected a value, got none",
    }


LISTS = st.none() | st.lists(st.none() | st.integers(-1, 30) | st.just(2**53 + 1), max_size=3)


@given(st.lists(st.tuples(LISTS, LISTS), min_size=1, max_size=25))
def test_every_row_is_in_one_group_unpadded_or_is_an_error(pairs):
    columns = {name: pa.array([p[i] for p in pairs], pa.list_(pa.int64())) for i, name in enumerate("ab")}
    result = feed(columns, model(a=("i8", [None, None]), b=("u8", [None, None])))
    good = {
        i: (a, b)
        for i, (a, b) in enumerate(pairs)
        if None not in (a, b) and None not in a + b and -1 not in b
    }
    found = [
        (row, (group.inputs["a"][i].tolist(), group.inputs["b"][i].tolist()))
        for group in result.groups
        for i, row in enumerate(group.rows)
    ]
    assert sorted(found) == list(good.items())
    assert set(result.errors) == set(range(len(pairs))) - set(good)
    assert len(result.groups) == len({(len(a), len(b)) for a, b in good.values()})


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view()])
def test_many_rows_with_one_fault_are_set_aside_together(monkeypatch, kind):
    attempts, dense = [], to_numpy.dense
    monkeypatch.setattr(to_numpy, "dense", lambda *a, **k: attempts.append(1) or dense(*a, **k))
    result = feed({"x": pa.array(["1.5", "NA", None, "2"] * 500, kind)}, model(x=("f4", [None])))
    assert result.groups[0].inputs["x"].tolist() == [1.5, 2] * 500
    assert len(result.errors) == 1000
    assert len(attempts) < 10


def test_columns_of_mixed_types_lie_side_by_side():
    (group,) = feed({"a": [1, None, 3], "b": [[0.5, 2], [0, 0], [4, 5]]}, THREE, inputs="b,a").groups
    assert group.inputs["x"].tolist() == [[0.5, 2, 1], [4, 5, 3]]


def test_labels_and_groups():
    one = model(x=("f4", [None]))
    columns = {"x": [1, 2], "is_a": [1, 0], "is_b": [0, 1], "shop": [7, None], "name": ["007 ", "1"]}
    (group,) = feed(columns, one, label="is_*", by="shop").groups
    assert (group.labels.tolist(), group.by.tolist()) == ([[1, 0], [0, 1]], ["7", None])
    assert feed(columns, one, label="name").groups[0].labels.tolist() == ["007", "1"]
    assert feed(columns, one, label="name", label_type="i8").groups[0].labels.tolist() == [7, 1]
    assert feed(columns, one, label="is_a", label_type=str).groups[0].labels.tolist() == ["1", "0"]
    assert list(feed({"x": [1, 2], "y": [np.nan, 1]}, one, label="y").errors) == [0]


def test_predicting_does_not_need_the_label_to_be_there():
    rows = pa.record_batch({"a": [1, 2], "y": [None, 1]})
    assert ColumnMap(rows.schema, model(x=("f4", [None])), label="y").feed(Batch(rows)).errors == {}


def test_a_text_model_takes_the_only_text_column_and_keeps_it():
    mapping = ColumnMap(schema("stars", review=pa.large_string()), model(text=(str, [None])))
    assert (mapping.inputs, mapping.kept.names) == ({"text": ("review",)}, ["stars", "review"])
