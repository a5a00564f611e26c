"""A Python callable as a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, ModelError, Option, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, try_example
from rowcall.models.probe.verdict import verdict_of
from rowcall.models.traits import Traits
from rowcall.models.wrappers import Adapter
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, cast, listed, take_rows


def load(function: Callable[..., Any], config: ModelConfig) -> Model:
    signature, example = config.signature, config.example
    if signature is None and example is None:
        signature, example = getattr(function, "signature", None), getattr(function, "example", None)
    model = FunctionModel(function, signature, example)
    return try_example(model, example) if signature else model  # without one, the example has been run


class FunctionModel(Adapter):
    """Calls with keywords if the parameters are named like the inputs, and with one dict otherwise.

    An example that is a bare array makes it call with a bare array. The result may be a dict, a tuple in
    the order of the outputs, or one array.
    """

    def __init__(self, function: Callable[..., Any], signature: Signature | None, example: object) -> None:
        self.wrapped = self._function = function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        # An object or a bound method has state to trample; a plain function is taken to have none.
        plain = inspect.isfunction(function) or isinstance(function, np.ufunc)
        self.thread_safe = getattr(function, "thread_safe", plain)
        if signature is None and example is None:
            raise InvalidInput(
                f"{self._name} cannot describe its tensors: load it with ",
                Option("example"),
                ", a few real rows, or with a signature",
            )
        if inspect.iscoroutinefunction(function):
            raise InvalidInput(f"expected a plain function, got the coroutine function {self._name}")
        parameters = _parameters(function)
        bare = example is not None and not isinstance(example, Mapping)
        if signature is None:
            named = example if isinstance(example, Mapping) else {next(iter(parameters), "x"): example}
            rows = {name: _as_array(value, f"example {name!r}") for name, value in named.items()}
        names = [spec.name for spec in signature.inputs] if signature else list(rows)
        self.takes_config = "config" in parameters and "config" not in names
        others = {name: p for name, p in parameters.items() if not (self.takes_config and name == "config")}
        self._pass = _convention(function, others, names, bare)
        self.signature = signature or self._learn(rows)
        self._outputs = [spec.name for spec in self.signature.outputs]
        self.independence = verdict_of(self)

    def run(self, inputs: Tensors, config: str = "") -> Tensors:
        result = self._invoke(inputs, config)
        if isinstance(result, Mapping):
            return dict(result)
        values = result if isinstance(result, tuple) else (result,)
        if result is None or len(values) != len(self._outputs):
            came = "None" if result is None else f"{len(values)} values"
            raise ModelError(f"expected {self._name} to return {listed(self._outputs)}, got {came}")
        return dict(zip(self._outputs, values, strict=True))

    def __repr__(self) -> str:
        return f"<function model {self._name}>"

    def _invoke(self, inputs: Tensors, config: str = "") -> Any:
        return self._pass(
            partial(self._function, config=config) if self.takes_config else self._function, inputs
        )

    def _learn(self, example: Tensors) -> Signature:
        """Run the example, and again with a row repeated, to see which output axes follow the rows."""
        counts = {len(array) for array in example.values() if array.ndim}
        if 0 in counts:
            raise InvalidInput(Option("example"), ": expected at least one row, got none")
        first = second = self._sample(example)
        if len(counts) == 1:
            with_rows = {name: array for name, array in example.items() if array.ndim}
            second = self._sample(example | take_rows(with_rows, [*range(counts.pop()), 0]))
        row = {name: array[:1] if array.ndim else array for name, array in example.items()}
        self.traits = Traits(example=row, loose_shapes=True)
        inputs = [TensorSpec(n, _dtype(a), (None, *a.shape[1:])[: a.ndim]) for n, a in example.items()]
        outputs = []
        for name, array in first.items():
            other = second.get(name, array)
            axes = [a if a == b else None for a, b in zip(array.shape, other.shape, strict=False)]
            outputs.append(TensorSpec(name, _dtype(array), axes if array.ndim == other.ndim else None))
        return Signature(inputs, outputs)

    def _sample(self, inputs: Tensors) -> Tensors:
        try:
            result = self._invoke({name: array.copy() for name, array in inputs.items()})
            if isinstance(result, tuple):
                fields = getattr(result, "_fields", [f"output_{index}" for index in range(len(result))])
                result = dict(zip(fields, result, strict=True))
            named = result if isinstance(result, Mapping) else {"output": result}
            return {name: _as_array(value, f"output {name!r}") for name, value in named.items()}
        except Exception as error:
            cause = error if isinstance(error, RowcallError) else f"{type(error).__name__}: {error}"
            raise ModelError(f"{self._name} failed on its example: {cause}") from error


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in that does not tell
        return {}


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


def _as_array(value: object, what: str) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidInput(f"{what}: expected an array: {error}") from None
    if array.dtype.kind in "OUST":
        return cast(value, np.dtype(_dtype(array)), what)
    return array.copy()


def _dtype(array: Array) -> Any:
    if array.dtype.kind not in "OUST":
        return array.dtype
    first = array.flat[0] if array.size else ""
    return bytes if isinstance(first, bytes) else np.float64 if isinstance(first, int | float) else str
