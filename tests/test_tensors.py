from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.tensors.column import Column
from rowcall.tensors.times import TimeType

NUMBERS = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()  # noqa: SIM905


def check(value, dtype):
    return TensorSpec("t", dtype, None).check(value)


@pytest.mark.parametrize(
    ("value", "dtype", "shown"),
    [
        ([256], "uint8", "256"),
        ([-1], "uint64", "-1"),
        ([1.5], "int64", "1.5"),
        ([float("nan")], "int32", "nan"),
        ([2], "bool", "2"),
        ([1e39], "float32", "1e"),
        ([70_000], "float16", "70000"),
        (np.array([2**53 + 1]), "float64", "9007199254740993"),
        (np.array([2.0**53]), "int64", "9007199254740992"),
        ([2**60 + 1, 1.0], "int64", "1152921504606846977"),
        ([2**53 + 1, 0.5], "float64", "9007199254740993"),
        (np.array([2**63], np.uint64), "int64", "9223372036854775808"),
        ([2**70], "int64", "1180"),
        (["1"], "float32", "'1'"),
        ([None, 1.0], "float32", "None"),
        ([1j], "float32", "1j"),
        ([[1], [1, 2]], "float32", "inhomogeneous"),
        (np.ma.array([1.0], mask=[True]), "float64", "masked"),
        ([1], str, "1"),
        ([b"\xff"], str, "UTF-8"),
        (["\ud800"], str, "UTF-8"),
    ],
)
def test_a_lossy_cast_names_the_tensor_and_the_value(value, dtype, shown):
    with pytest.raises(InvalidInput, match=f"input 't': expected .*{shown}"):
        check(value, dtype)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([1.0, 255], "uint8", [1, 255]),
        ([2**63 + 1, 1], "uint64", [2**63 + 1, 1]),
        (np.array([1, 2.5], object), "float32", [1, 2.5]),
        (np.array([1, 2], ">i4"), "int32", [1, 2]),
        ([0.1, float("inf")], "float32", [float(np.float32(0.1)), float("inf")]),
        (["a\0", b"\xc3\xa9"], str, ["a\0", "é"]),
        (["é", b"\xff\0"], bytes, [b"\xc3\xa9", b"\xff\0"]),
        (np.array(["ab"]), str, ["ab"]),
        ([], "int8", []),
    ],
)
def test_a_faithful_cast_passes(value, dtype, expected):
    array = check(value, dtype)
    assert array.tolist() == expected
    assert array.dtype == (object if dtype in (str, bytes) else dtype)


@settings(max_examples=600)
@given(st.sampled_from(NUMBERS).flatmap(lambda dtype: npst.arrays(dtype, 1)), st.sampled_from(NUMBERS[:-3]))
def test_a_cast_to_integers_is_exact_or_refused(array, dtype):
    try:
        converted = check(array, dtype)
    except InvalidInput:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        assert array.dtype.kind == "f" or not low <= array.item() <= high
    else:
        assert Fraction(converted.item()) == Fraction(array.item())


def test_a_request_is_held_against_the_signature():
    specs = [TensorSpec("a", "float32", (-1, 2)), TensorSpec("b", "int64", ())]
    signature = Signature(specs, specs)
    assert list(signature.check({"b": 1, "a": [[1, 2]]})) == ["a", "b"]
    for inputs, message in [
        ({"a": [[1, 2]]}, "expected the inputs 'a', 'b', got 'a'"),
        ({"a": [[1, 2]], "b": 1, "c": 1}, "got 'a', 'b', 'c'"),
        ({"a": [1, 2], "b": 1}, r"'a': expected shape \[\?, 2\], got \[2\]; one row has shape \[1, 2\]"),
        ({"a": [[1, 2]], "b": [1]}, r"'b': expected shape \[\], got \[1\]"),
        ([[1, 2]], "expected a data frame, .* or a dict .*got list"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            signature.check(inputs)
    with pytest.raises(InvalidInput, match="unknown output 'c'"):
        signature.select(["c"])


def test_a_dict_of_arrays_is_checked_like_any_other_request():
    specs = [TensorSpec("a", "float32", (-1, 2)), TensorSpec("b", "int64", (-1,))]
    signature, a, b = Signature(specs, specs), np.ones((1, 2), np.float32), np.ones(1, np.int64)
    for given_a, given_b in [(a, b), (a.astype(">f4"), b), (a, b[:, None]), (a, b.astype(float))]:
        checked = signature.check({"b": given_b, "a": given_a})
        assert [(x.dtype, x.shape) for x in checked.values()] == [(a.dtype, a.shape), (b.dtype, b.shape)]
    masked = np.ma.masked_all(1, np.int64)
    for wrong in ({"a": a.T}, {"a": a[0]}, {"b": b[0, ...]}, {"b": b / 2}, {"b": masked}, {"c": b}):
        with pytest.raises(InvalidInput):
            signature.check({"a": a, "b": b} | wrong)


@pytest.mark.parametrize("declared", [(None,), (None, 1), (3,), (3, 1)])
@pytest.mark.parametrize("given", [[1, 2, 3], [[1], [2], [3]]])
def test_one_value_a_row_is_taken_flat_or_as_a_column(declared, given):
    array = TensorSpec("t", "float32", declared).check(given)
    assert array.tolist() == ([1, 2, 3] if len(declared) == 1 else [[1], [2], [3]])


@given(
    st.lists(st.sampled_from([None, 1, 2]), max_size=3).map(tuple),
    st.lists(st.integers(0, 2), max_size=3).map(tuple),
)
@settings(max_examples=500)
def test_no_other_shape_is_changed(declared, shape):
    spec = TensorSpec("t", "float64", declared)
    column = (
        shape and declared and {declared[1:], shape[1:]} == {(), (1,)} and declared[0] in (None, shape[0])
    )
    if spec.fits(shape) or column:
        assert spec.check(np.zeros(shape)).shape == ((shape[0], *declared[1:]) if column else shape)
    else:
        with pytest.raises(InvalidInput, match="expected shape"):
            spec.check(np.zeros(shape))


@pytest.mark.parametrize("names", [["b"], ["b", "a"]])
def test_a_data_frame_feeds_column_vectors_by_name(names):
    specs = [TensorSpec(name, "float32", (None, 1)) for name in names]
    checked = Signature(specs, specs).check(pd.DataFrame({"a": [1, 2], "b": [3, 4], "c": [5, 6]}))
    expected = {"a": [[1], [2]], "b": [[3], [4]]}
    assert {name: array.tolist() for name, array in checked.items()} == {n: expected[n] for n in names}


def test_a_masked_value_is_missing_and_a_time_is_no_number():
    def column(dtype, **facts):
        return TensorSpec("x", dtype, (None,)).with_column(Column(**facts))

    numbers, names = column(float, takes_missing=True), column(str, takes_integers=True)
    masked, days = np.ma.array([1, 2], mask=[False, True]), np.array(["2024-05-31"] * 2, "M8[D]")
    np.testing.assert_array_equal(numbers.check(masked), [1, np.nan])
    dates = column(str, takes_missing=True, time=TimeType("D"))
    assert dates.check(np.ma.array(days, mask=masked.mask)).tolist() == ["2024-05-31", None]
    for spec, value in [(names, masked), (names, days.astype("M8[ns]")), (numbers, np.array([5], "m8[ns]"))]:
        with pytest.raises(InvalidInput):
            spec.check(value)


def test_a_list_in_the_place_of_a_number_is_named():
    with pytest.raises(InvalidInput, match=r"expected float64, got the list value \[1, 2\]"):
        TensorSpec("x", float, [None]).check(pd.Series([[1, 2], [3, 4]]))
