"""A Python callable as a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from rowcall.backends.frames import as_output, frame_of, spec_like
from rowcall.checks.closeness import OTHER_CONTAINER, difference
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, set_verdict, try_example, verdict_of
from rowcall.models.registry import instance
from rowcall.models.traits import Traits
from rowcall.models.wrapper import Adapter
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, cast, listed, take_rows
from rowcall.tensors.casting import with_missing_filled
from rowcall.tensors.column import Column
from rowcall.tensors.json_values import copied, is_nested, json_rows
from rowcall.tensors.spec import json_spec
from rowcall.tensors.times import TimeType, with_times_as_text

_is_frame = instance("pandas", "DataFrame")
_AWAIT = "It runs on a worker thread, so wrap it in a plain `def` that returns `asyncio.run(...)` of the call"
_SAMPLE_ROWS = 16


def load(function: Callable[..., Any], config: ModelConfig) -> Model:
    signature, example = config.signature, config.example
    if signature is None and example is None:
        signature, example = getattr(function, "signature", None), getattr(function, "example", None)
    if signature is not None:
        model = FunctionModel(function, signature, example, takes_frame=_wants_frame(function))
        return try_example(model, example)
    # The example runs as the signature is learned.
    return _from_frame(function, example) if _is_frame(example) else FunctionModel(function, None, example)


def _wants_frame(function: Callable[..., Any]) -> bool:
    return any("DataFrame" in str(first.annotation) for first in list(_parameters(function).values())[:1])


def _from_frame(function: Callable[..., Any], example: Any) -> Model:
    """A frame of numbers is one matrix, if the function does not tell the two apart."""
    as_matrix = None
    if not _wants_frame(function) and all(kind.kind in "biuf" for kind in example.dtypes):
        with suppress(RowcallError):
            as_matrix = FunctionModel(function, None, example)
            if example.columns.inferred_type == "string" and example.columns.is_unique:
                spec = as_matrix.signature.inputs[0].with_column(Column(matrix_columns=tuple(example)))
                as_matrix.signature = Signature([spec], as_matrix.signature.outputs)
    try:
        if not example.columns.is_unique:
            raise InvalidInput(
                Option("example"), f": expected each column once, got {listed(example.columns)}"
            )
        specs = [spec_like(label, values) for label, values in example.items()]
        rows = {spec.name: spec.check(example[spec.column.name]) for spec in specs}
        by_keyword = len(specs) > 1 and set(rows) <= set(_parameters(function))
        model = FunctionModel(function, None, rows, specs, takes_frame=not by_keyword)
    except RowcallError:
        if as_matrix:
            return as_matrix
        raise
    if as_matrix is None:
        return model
    one, other = (_side_by_side(each.answers) for each in (as_matrix, model))
    same = one.shape == other.shape and one.dtype.hasobject == other.dtype.hasobject
    return as_matrix if same and not difference(one, other, OTHER_CONTAINER) else model


def _side_by_side(outputs: Tensors) -> Array:
    """Column after column, so that a matrix equals a frame of its columns."""
    return np.concatenate([array.T.ravel() for array in outputs.values()])


class FunctionModel(Adapter):
    """Calls with keywords if the parameters are named like the inputs, and with one dict otherwise.

    An example that is a bare array makes it call with a bare array, and `takes_frame` with a data frame. The
    result may be a dict, a data frame, a tuple in the order of the outputs, or one array. Lists or dicts
    that make no array are JSON values, one for each row.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature | None,
        example: object,
        inputs: Sequence[TensorSpec] = (),
        *,
        takes_frame: bool = False,
    ) -> None:
        """`inputs` describe the example's, where only the outputs are to be learned."""
        self.wrapped = self._function = function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        # An object or a bound method has state to trample; a plain function is taken to have none.
        plain = inspect.isfunction(function) or isinstance(function, np.ufunc)
        self.thread_safe = getattr(function, "thread_safe", plain)
        if any(map(_is_async, (function, type(function).__call__))):
            raise InvalidInput(
                f"expected a plain function, got the coroutine function {self._name}. {_AWAIT}"
            )
        if signature is None and example is None:
            raise InvalidInput(
                f"{self._name} cannot describe its tensors: load it with ",
                Option("example"),
                ", a few real rows, or with a signature",
            )
        parameters = _parameters(function)
        bare = example is not None and not isinstance(example, Mapping)
        if signature is None:
            named = example if isinstance(example, Mapping) else {next(iter(parameters), "x"): example}
            convert = _as_array if bare else _as_rows  # a bare list of dicts would be read as records
            rows = {name: convert(value, f"example {name!r}") for name, value in named.items()}
            inputs = inputs or [_input(name, rows[name], value) for name, value in named.items()]
        inputs = signature.inputs if signature else inputs
        names = [spec.name for spec in inputs]
        self._takes_frame = takes_frame
        self._times = {} if takes_frame else {s.name: s.column.time for s in inputs if s.column.time}
        self.takes_config = "config" in parameters and "config" not in names
        others = {name: p for name, p in parameters.items() if not (self.takes_config and name == "config")}
        self.pass_to = (
            partial(_with_frame, inputs) if takes_frame else _convention(function, others, names, bare)
        )
        self.signature = signature or Signature(inputs, self._learn(rows))
        self._outputs = [spec.name for spec in self.signature.outputs]
        self._json = {spec.name for spec in self.signature.outputs if spec.is_json}
        set_verdict(self, verdict_of(self))

    def run(self, inputs: Tensors, config: str = "") -> Tensors:
        result = self._invoke(inputs, config)
        if _is_frame(result) and set(self._outputs) <= set(map(str, result.columns)):
            result = {str(name): values for name, values in result.items()}
        if isinstance(result, Mapping):
            return {name: self._output(name, values) for name, values in result.items()}
        values = result if isinstance(result, tuple) else (result,)
        if result is None or len(values) != len(self._outputs):
            came = "None" if result is None else f"{len(values)} values"
            raise ModelError(f"expected {self._name} to return {listed(self._outputs)}, got {came}")
        return {name: self._output(name, value) for name, value in zip(self._outputs, values, strict=True)}

    def _output(self, name: str, values: Any) -> Any:
        if name in self._json:
            return values
        if type(values) is list and name in self._outputs and _is_structured(values):
            raise ModelError(
                f"output {name!r}: expected an array, got dicts or lists of different lengths. For a JSON "
                "value in each row, load the function with an ",
                Option("example"),
                " whose answers show that, or with a signature in which the output's type is 'json'",
            )
        return as_output(values)

    def __repr__(self) -> str:
        return f"<function model {self._name}>"

    def _invoke(self, inputs: Tensors, config: str = "") -> Any:
        if self._times:
            inputs = inputs | {n: time.as_numpy(inputs[n], f"input {n!r}") for n, time in self._times.items()}
        function = partial(self._function, config=config) if self.takes_config else self._function
        if inspect.iscoroutine(result := self.pass_to(function, inputs)):
            result.close()
            raise ModelError(f"expected {self._name} to return its outputs, got a coroutine. {_AWAIT}")
        return result

    def _learn(self, example: Tensors) -> list[TensorSpec]:
        """Run the example, and again with a row repeated, to see which output axes follow the rows."""
        counts = {len(array) for array in example.values() if array.ndim}
        if 0 in counts:
            raise InvalidInput(Option("example"), ": expected at least one row, got none")
        self.answers = first = second = self._sample(example)
        if len(counts) == 1:
            with_rows = {name: array for name, array in example.items() if array.ndim}
            second = self._sample(example | take_rows(with_rows, [*range(min(counts)), 0]))
        row = {name: array[:1] if array.ndim else array for name, array in example.items()}
        self.traits = Traits(example=row, loose_shapes=True)
        outputs = []
        for name, array in first.items():
            other = second.get(name, array)
            if is_nested(array) or is_nested(other):
                if len(array) not in counts:
                    raise ModelError(
                        f"output {name!r}: expected a list or a dict for each row of the example, "
                        f"got {len(array)} of them"
                    )
                outputs.append(json_spec(name, json_rows(array[:_SAMPLE_ROWS], name).tolist()))
                continue
            axes = [a if a == b else None for a, b in zip(array.shape, other.shape, strict=False)]
            outputs.append(TensorSpec(name, _dtype(array), axes if array.ndim == other.ndim else None))
        return outputs

    def _sample(self, inputs: Tensors) -> Tensors:
        try:
            result = self._invoke({name: copied(array) for name, array in inputs.items()})
            if isinstance(result, tuple):
                fields = getattr(result, "_fields", [f"output_{index}" for index in range(len(result))])
                result = dict(zip(fields, result, strict=True))
            if _is_frame(result) and (
                self._takes_frame or any(kind.kind not in "biuf" for kind in result.dtypes)
            ):
                result = {str(name): values for name, values in result.items()}
            named = result if isinstance(result, Mapping) else {"output": result}
            return {name: _as_rows(as_output(value), f"output {name!r}") for name, value in named.items()}
        except Exception as error:
            cause = error if isinstance(error, RowcallError) else f"{type(error).__name__}: {error}"
            raise ModelError(f"{self._name} failed on its example: {cause}") from error


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in that does not tell
        return {}


def _with_frame(specs: Sequence[TensorSpec], function: Callable[..., Any], inputs: Tensors) -> Any:
    return function(frame_of(specs, inputs))


def _input(name: str, rows: Array, given: object) -> TensorSpec:
    if is_nested(rows):
        return json_spec(name, rows[:1].tolist())
    spec = TensorSpec(name, _dtype(rows), (None, *rows.shape[1:])[: rows.ndim])
    if time := TimeType.of(np.asarray(given)):
        return spec.with_column(Column(kind="time", takes_missing=True, time=time))
    if spec.is_string and None in (strings := rows.ravel().tolist()):
        return spec.with_column(
            Column(kind="text", categories=("",) * ("" in strings), takes_missing=True, had_gaps=True)
        )
    return spec


def _convention(
    function: Callable[..., Any],
    parameters: Mapping[str, inspect.Parameter],
    names: Sequence[str],
    bare: bool,
) -> Callable[[Callable[..., Any], Tensors], Any]:
    def accepts(*args: object, **keywords: object) -> bool:
        try:
            inspect.Signature(list(parameters.values())).bind(*args, **keywords)
        except TypeError:
            return False
        return True

    def with_one_dict(function: Callable[..., Any], inputs: Tensors) -> Any:
        try:
            return function(inputs)
        except (TypeError, AttributeError) as error:
            raise ModelError(
                f"the model raised {type(error).__name__}: {error} (it was given one dict, since its "
                f"parameters are not named like its inputs, {listed(names)})"
            ) from error

    if not bare and parameters and accepts(**dict.fromkeys(names)):
        return lambda function, inputs: function(**inputs)
    if bare or (not inspect.isfunction(function) and (not parameters or isinstance(function, np.ufunc))):
        return lambda function, inputs: function(*inputs.values())
    if accepts({}):
        return with_one_dict
    raise InvalidInput(
        f"expected parameters named like the inputs, {listed(names)}, got {listed(parameters)}"
    )


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _is_structured(rows: list[Any]) -> bool:
    """A quick look, for a better message: whether the rows hold dicts, or lists of different lengths."""
    while (kinds := set(map(type, rows))) == {list}:
        if len(set(map(len, rows))) > 1:
            return True
        rows = rows[0]
    return len({row.shape for row in rows}) > 1 if kinds == {np.ndarray} else dict in kinds


def _as_rows(value: Any, what: str) -> Array:
    """An array if the values make one. Otherwise, lists and dicts are JSON values."""
    try:
        return _as_array(value, what)
    except InvalidInput:
        rows = value if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1 else ()
        if not any(isinstance(row, list | tuple | Mapping) or getattr(row, "ndim", 0) for row in rows):
            raise
        return json_rows(value, what)


def _as_array(value: object, what: str) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidInput(f"{what}: expected an array: {error}") from None
    if TimeType.of(array):
        texts = with_missing_filled(with_times_as_text(value), np.dtype(str))
        return cast(texts, np.dtype(str), what, takes_none=True)
    if array.dtype.kind in "OUST":
        return cast(value, np.dtype(_dtype(array)), what, takes_none=True)
    return array.copy()


def _dtype(array: Array) -> Any:
    if array.dtype.kind not in "OUST":
        return array.dtype
    first = next((value for value in array.flat if value is not None), "")
    return bytes if isinstance(first, bytes) else np.float64 if isinstance(first, int | float) else str
