"""What a request declares is checked before its values are decoded, and by the signature's own rule."""

import json
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.wire import json_text
from rowcall.wire.declared import check_declared

AXES = st.lists(st.integers(0, 2), max_size=3)
JSON = st.recursive(
    st.text('[]{},"\\a') | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[,"\\'), inner),
    max_leaves=8,
)


def is_refused(check, *arguments):
    try:
        check(*arguments)
    except InvalidInput:
        return True
    return False


@settings(max_examples=400)
@given(
    st.sampled_from(["float32", "int8", "bool", str, bytes]),
    st.none() | st.lists(st.none() | st.integers(1, 2), max_size=3),
    st.sampled_from("xy"),
    st.sampled_from(["f8", "u1", "?", "O"]),
    AXES,
)
def test_it_agrees_with_the_signature_for_harmless_values(dtype, axes, name, sent, shape):
    signature = Signature(specs := [TensorSpec("x", dtype, axes)], specs)
    array = np.full(shape, "1" if sent == "O" else 1, sent)
    early = is_refused(check_declared, signature, [(name, array.dtype, shape)])
    late = is_refused(signature.check, {name: array})
    assert early == late or (late and not math.prod(shape))


@given(JSON)
def test_punctuation_leaves_out_what_is_inside_strings(value):
    text = json.dumps(value).encode()
    expected = re.sub(rb"[^][{},]", b"", re.sub(rb'"(?:[^"\\]|\\.)*"', b"", text))
    assert json_text.punctuation(text) == expected


def test_names_from_numpy_and_from_other_encodings_are_written():
    assert json.loads(json_text.encode({np.str_("a"): [np.str_("b"), np.int64(1)]})) == {"a": ["b", 1]}
    assert json.loads(json_text.encode({np.str_("a"): "mod\udce8le"})) == {"a": "mod?le"}
    with pytest.raises(TypeError):
        json_text.encode(object())
