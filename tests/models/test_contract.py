"""Options, backends and traits: each is declared once, and the rest follows from that."""

import inspect
import pickle
import re
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer

import rowcall
from rowcall import InvalidInput, Signature, TensorSpec, Traits
from rowcall.backends import builtin
from rowcall.cache.entries import keys_of
from rowcall.cli import app
from rowcall.errors import BadData, Option, with_flags
from rowcall.models import registry
from rowcall.models.config import EngineOptions, LoadOptions, ModelConfig, declarations
from tests.doubles import Scaler, rows

COMMANDS = typer.main.get_command(app).commands
FLAGS = {
    name: {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
    for name, command in COMMANDS.items()
}


class Wrapper(rowcall.Model):
    """It changes its input and returns another type than it declares, as users' code may."""

    def __init__(self, inner):
        self.inner, self.threads = inner, []
        self.signature = Signature(inner.signature.inputs, [TensorSpec("best", "float32", (None,))])
        self.inherit(inner)

    def run(self, inputs):
        self.threads.append(threading.current_thread())
        best = self.inner.run(inputs)["output_probability"].max(axis=1)
        inputs["X"][:] = 0
        return {"best": best.astype(float)}


def test_a_wrapper_keeps_the_fast_path_and_the_verdict_but_is_not_trusted(digits):
    inner, given = rowcall.load(digits.path), digits.rows[:1].copy()
    wrapper = Wrapper(inner)
    assert (wrapper.independence, wrapper.independence_reason) == ("independent", inner.independence_reason)
    with rowcall.Engine(wrapper) as engine:
        for _ in range(200):
            best = engine.predict(given)["best"]
    assert threading.current_thread() in wrapper.threads  # once the engine has timed a short run
    assert best.dtype == np.float32 and best[0] == pytest.approx(digits.probabilities[0].max())
    assert np.array_equal(given, digits.rows[:1])


def test_an_inherited_verdict_does_not_cover_an_input_without_rows(digits):
    class Scaled(Wrapper):
        def __init__(self, inner):
            super().__init__(inner)
            self.signature = Signature(
                [*inner.signature.inputs, TensorSpec("k", "float32", (1,))], self.signature.outputs
            )

        def run(self, inputs):
            return {"best": np.full(len(inputs["X"]), inputs["k"][0])}

    with rowcall.Engine(Scaled(rowcall.load(digits.path)), max_wait=0.05) as engine:
        futures = [engine.submit({"X": digits.rows[:1], "k": [k]}) for k in (1, 2, 3)]
        assert [future.result()["best"][0] for future in futures] == [1, 2, 3]


class TwoArguments(rowcall.DeadlineExceeded):
    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")


def test_a_users_own_error_can_be_pickled():
    assert repr(pickle.loads(pickle.dumps(TwoArguments("a", "b")))) == "TwoArguments('a: b')"


def test_outputs_of_another_type_are_converted_even_if_they_are_trusted():
    class Wide(Scaler):
        traits = Traits(trusted_io=True)

        def run(self, inputs):
            return {name: array.astype(float) for name, array in super().run(inputs).items()}

    with rowcall.Engine(Wide(), cache=rowcall.Cache()) as engine:
        assert [engine.predict(rows(3))["y"].tolist() for _ in range(2)] == [[[6, 6]]] * 2


def test_traits_of_another_type_are_refused():
    model = Scaler()
    model.traits = ["height", "colour"]
    with pytest.raises(rowcall.ModelError, match="Scaler must set `traits` to a rowcall"):
        rowcall.load(model)


def test_each_option_is_a_keyword_and_a_flag():
    for function, options in ((rowcall.load, LoadOptions), (rowcall.Engine, EngineOptions)):
        assert list(inspect.signature(function).parameters) == ["model", *declarations(options)]
    assert {Option(name).flag for name, d in declarations(ModelConfig).items() if d.flag} <= FLAGS["serve"]
    with pytest.raises(TypeError, match=r"load\(\) .* 'workers'"):
        rowcall.load("model.onnx", workers=2)


def test_a_backend_must_say_whether_it_runs_code(tmp_path, monkeypatch):
    from rowcall.server.repository.catalog import Catalog

    with pytest.raises(TypeError, match="runs_code"):
        registry.Backend(name="a pickle", recognises=registry.suffix(".dill"), load=builtin.ONNX.load)
    (tmp_path / "m.dill").touch()
    for runs_code, served in ((True, []), (False, [("m", "1")])):
        row = replace(builtin.ONNX, recognises=registry.suffix(".dill"), runs_code=runs_code)
        monkeypatch.setattr(builtin, "BACKENDS", [row])
        assert list(Catalog([str(tmp_path)]).sources()) == served


def test_an_option_is_spelled_for_its_reader_also_when_wrapped_and_pickled():
    inner = InvalidInput(
        "'label=' is bad; give ", Option("on_error", "keep"), " or ", Option("quotes", False)
    )
    error = pickle.loads(pickle.dumps(BadData("a.csv: ", inner)))
    assert str(error) == "a.csv: 'label=' is bad; give on_error='keep' or quotes=False"
    assert with_flags(error) == "a.csv: 'label=' is bad; give --on-error keep or --no-quotes"


def test_messages_name_only_options_that_exist_and_never_as_flags():
    package, known = Path(rowcall.__file__).parent, set().union(*FLAGS.values())
    keywords = {*declarations(ModelConfig), "quotes", "df"}
    for path in package.rglob("*.py"):
        text = path.read_text()
        for name in re.findall(r'Option\("(\w+)"', text):
            assert Option(name).flag in known or name in keywords, path
        if path.parent.name != "cli" and path.name != "errors.py":
            assert not known.intersection(re.findall(r"--[a-z-]+", text)), path


def test_a_config_text_is_keyed_as_a_last_input():
    inputs, column = {"x": rows(1, 2)}, {"config": np.array(["a\0", "a\0"], object)}
    for count in (2, None):
        assert keys_of(b"m", inputs, count, "a\0") == keys_of(b"m", inputs | column, count)
