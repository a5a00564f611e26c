"""Lists of records, held against the same rows as columns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowcall
from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.tensors.column import Column

GAPS = Column(takes_missing=True)
SPECS = [
    TensorSpec("tenure", float, (None,)).with_column(GAPS),
    TensorSpec("plan", str, (None,)).with_column(GAPS),
    TensorSpec("age", float, (None,)),
    TensorSpec("visits", "int32", (None, 1)),
    TensorSpec("history", "float32", (None, None)),
]
SIGNATURE = Signature(SPECS, SPECS[:1])
GOOD = {"tenure": 3, "plan": "pro", "age": 40.5, "visits": 2, "history": [1, 2.5]}


def test_an_engine_takes_records():
    records = [GOOD, dict(reversed(GOOD.items())) | {"tenure": None, "plan": None, "visits": [7]}]
    with rowcall.Engine(rowcall.load(lambda rows: rows, signature=Signature(SPECS, SPECS))) as engine:
        answer = engine.predict(records)
    np.testing.assert_array_equal(answer["tenure"], [3, np.nan])
    assert (answer["plan"].tolist(), answer["visits"].tolist()) == (["pro", None], [[2], [7]])
    assert [array.shape for array in SIGNATURE.check([]).values()] == [(0,), (0,), (0,), (0, 1), (0, 0)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (GOOD | {"tenur": 1}, "record 1, field 'tenur': unknown; the model takes 'tenure', 'plan'"),
        ({k.title(): v for k, v in GOOD.items()}, "record 1, field 'Tenure': unknown"),
        ({k: v for k, v in GOOD.items() if k != "plan"}, "record 1, field 'plan': expected it .* give null"),
        (GOOD | {"age": None}, "record 1, field 'age': expected a value"),
        (GOOD | {"age": "40"}, "record 1, field 'age': expected float64, got the str value '40'"),
        (GOOD | {"age": 2**53 + 1}, "record 1, field 'age': expected float64"),
        (GOOD | {"age": 10**400}, "record 1, field 'age': expected"),
        (GOOD | {"plan": 7}, "record 1, field 'plan': expected str"),
        (GOOD | {"visits": 1.5}, "record 1, field 'visits': expected int32"),
        (GOOD | {"history": [1]}, r"record 1, field 'history': expected shape \[2\], as in record 0"),
        ([1, 2], "record 1: expected fields with names, got a list; the model takes 'tenure', "),
    ],
)
def test_an_error_names_the_record_and_the_field(record, message):
    with pytest.raises(InvalidInput, match=message):
        SIGNATURE.check([GOOD, record])


@given(
    st.lists(st.none() | st.booleans() | st.floats() | st.integers(-(2**54), 2**54), min_size=1, max_size=4)
)
def test_the_short_way_for_numbers_agrees_with_the_general_check(values):
    def outcome(inputs):
        try:
            return repr(Signature(SPECS[:1], SPECS).check(inputs)["tenure"].tolist())
        except InvalidInput:
            return "refused"

    assert outcome([{"tenure": value} for value in values]) == outcome({"tenure": values})


@given(
    st.lists(st.sampled_from(["a", "é", "", None, "\ud800", b"b", 1, np.str_("c")]), min_size=1, max_size=3)
)
def test_the_short_ways_for_strings_agree_with_the_general_check(values):
    def outcome(inputs):
        try:
            return repr(Signature(SPECS[1:2], SPECS).check(inputs)["plan"].tolist())
        except InvalidInput:
            return "refused"

    expected = outcome({"plan": values})
    assert outcome([{"plan": value} for value in values]) == expected
    assert outcome({"plan": np.array(values, object)}) == expected
