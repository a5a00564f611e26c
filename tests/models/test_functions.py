import numpy as np
import pytest

import rowcall
from rowcall import InvalidInput, ModelError, Signature, TensorSpec
from tests.doubles import Scaler, rows


def described(model):
    return [str(spec) for spec in (*model.signature.inputs, *model.signature.outputs)]


def predict(model, inputs):
    with rowcall.Engine(model) as engine:
        return {name: array.tolist() for name, array in engine.predict(inputs).items()}


def test_the_signature_is_learned_from_an_example():
    def count(text, weight):
        return {"length": [len(t) for t in text] * weight, "upper": [t.upper() for t in text]}

    model = rowcall.load(count, example={"text": ["ab"], "weight": np.array([2])})
    assert described(model) == ["text: str [?]", "weight: int64 [?]", "length: int64 [?]", "upper: str [?]"]
    assert model.fingerprint is None
    assert predict(model, {"text": [b"a", "b\0"], "weight": [1, 3]}) == {
        "length": [1, 6],
        "upper": ["A", "B\0"],
    }


def test_an_output_that_does_not_follow_the_rows_makes_it_coupled():
    model = rowcall.load(lambda x: (x.sum(axis=0), x), example=rows(1, 2))
    assert described(model) == ["x: float32 [?, 2]", "output_0: float32 [2]", "output_1: float32 [?, 2]"]
    assert model.independence == "coupled"
    assert predict(model, rows(1, 2, 3))["output_0"] == [6, 6]


@pytest.mark.parametrize("function", [lambda b, a: a - b, lambda d: {"y": d["a"] - d["b"]}, np.subtract])
def test_calling_conventions(function):
    a, b, y = (TensorSpec(name, "int64", (None,)) for name in "aby")
    assert predict(rowcall.load(function, signature=Signature([a, b], [y])), {"b": [1], "a": [5]}) == {
        "y": [4]
    }


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: None, "got None"),
        (lambda x: {"z": x}, "return 'y' by name, got 'z'"),
        (lambda x: x / 2, "output 'y': expected int64, got the float64 value 0.5"),
        (lambda x: x[:, None], r"expected shape \[\?\], got"),
        (lambda x: x[:-1], "wrong number of rows"),
        (lambda x: np.concatenate([x, x]), "wrong number of rows"),
        (lambda other: other + 1, "not named like its inputs"),
        (lambda x: exit(3), "SystemExit"),
    ],
)
def test_a_function_that_breaks_its_signature_is_an_error(function, message):
    x, y = (TensorSpec(name, "int64", (None,)) for name in "xy")
    with rowcall.Engine(rowcall.load(function, signature=Signature([x], [y]))) as engine:
        for _ in range(2):
            with pytest.raises(ModelError, match=message):
                engine.predict([1, 2, 3])


def test_python_code_is_loaded_by_name(tmp_path):
    for factor in (2, 3):
        (tmp_path / "m.py").write_text(f"def f(x):\n    return x * {factor}\nf.example = [1]\n")
        assert predict(f"{tmp_path}/m.py:f", [5]) == {"output": [5 * factor]}
    assert predict(rowcall.load("tests.doubles:Scaler", outputs=["z"]), rows(1)) == {"z": [[2, 2]]}
    with pytest.raises(ModelError, match="no attribute 'g'"):
        rowcall.load(f"{tmp_path}/m.py:g")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: x, {}, "example="),
        (3, {}, "got a int"),
        (Scaler(), {"device": "cuda"}, "device"),
        (Scaler(), {"independence": "yes"}, "independence"),
        (Scaler(), {"signature": Scaler().signature}, "signature= is for a callable"),
    ],
)
def test_a_wrong_call_of_load(model, options, message):
    with pytest.raises(InvalidInput, match=message):
        rowcall.load(model, **options)


def test_an_example_may_be_named_by_a_string(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.ones((2, 3), np.float32))
    (spec,) = rowcall.load(lambda x: x.sum(1), example=str(path)).signature.inputs
    assert (spec.dtype, spec.shape) == (np.float32, (None, 3))
    (text,) = rowcall.load(lambda text: np.array([len(str(text))]), example="a fine film").signature.inputs
    assert (text.is_string, text.shape) == (True, ())
