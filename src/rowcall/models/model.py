"""What every model is, and how to call one without trusting it."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rowcall.errors import InvalidInput, ModelError, RowcallError
from rowcall.models.traits import Traits
from rowcall.models.verdict import Verdict, declared, from_signature
from rowcall.tensors import Signature, Tensors, cast, listed, shape_text
from rowcall.tensors.categorical import caller_takes_categorical, plain
from rowcall.tensors.json_values import copied
from rowcall.tensors.methods import DEFAULT, method_for

GPU_CALLS = 2  # in flight on one GPU: while it computes a batch, the next is joined and copied


class ClassNumbers(list[int]):
    """The `classes` 0, 1, ... of a model whose file does not say what training called them."""


class Model(ABC):
    """Named arrays in, named arrays out, rows along axis 0. Set `signature` and write `run`."""

    signature: Signature
    fingerprint: str | None = None
    """A digest of all that decides its answers, or None where that cannot be known."""
    independence: str = "auto"
    """Either "independent", "coupled", or "auto" to have it probed on the first real rows."""
    _rows_verdict: Verdict | None = None
    """What rowcall has found: see `verdict_of`. It counts only while `independence` is its word."""
    classes: Sequence[Any] | None = None
    """The label of each column of its scores."""
    concurrency: int = 1
    """Calls worth having in flight. More than one says that `run` is thread-safe."""
    thread_safe: bool = False
    """Whether several threads may be in `run` at once."""
    takes_config: bool = False
    """Whether `run` has a keyword `config`, for the text that a GraphPipe request may carry."""
    traits: Traits = Traits()
    """What else it says about how it runs."""

    @property
    def methods(self) -> Mapping[str, "Model"]:
        """The model that answers each method, the natural one first. This one answers "default"."""
        return {DEFAULT: self}

    @property
    def signatures(self) -> Mapping[str, Signature]:
        """Each method's, by name. A model that also takes files or texts has a "raw" one."""
        return {name: method.signature for name, method in self.methods.items()}

    @property
    def independence_reason(self) -> str:
        """Why `independence` is what it is."""
        return verdict_of(self).reason

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """Every output of the signature, for a batch of checked inputs."""

    def inherit(self, inner: "Model") -> None:
        """For a wrapper: run as `inner` does. Its own code must be thread-safe, quick, and row by row."""
        self.independence, self._rows_verdict = inner.independence, inner._rows_verdict
        self.traits = inner.traits.inherited()
        self.concurrency, self.thread_safe = inner.concurrency, inner.thread_safe

    def replicate(self) -> "Model":
        """A copy for another worker. Write it to run a model that is not thread-safe in parallel."""
        return self

    def close(self) -> None:  # noqa: B027
        """Free what the model holds."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def verdict_of(model: Model) -> Verdict:
    """The model's `independence` with its grounds. A word that rowcall did not find is a declaration."""
    found = model._rows_verdict
    if found is None or found.word != model.independence:
        return declared(model.independence, model.signature)
    # A wrapper may have copied the verdict, and added a tensor that has no row axis.
    return found if found.coupled else from_signature(model.signature) or found


def set_verdict(model: Model, verdict: Verdict) -> None:
    """The grounds go last, so that a model whose `independence` is read-only stays as it was."""
    model.independence, model._rows_verdict = verdict.word, verdict


def verdict_state(model: Model) -> dict[str, object]:
    """The state for a `__reduce__` whose copy keeps the verdict."""
    return {"independence": model.independence, "_rows_verdict": model._rows_verdict}


def fingerprint_of(digests: bytes, *facts: object) -> str:
    """Cache folders are keyed by these, so what a backend passes must never change for the same model."""
    return hashlib.sha256(digests + json.dumps(facts).encode()).hexdigest()


def title_of(model: Model) -> str:
    return repr(model).strip("<>")


def call(model: Model, inputs: Tensors, config: str = "") -> Tensors:
    """Run the model. The inputs are left unchanged, the outputs are new arrays, and errors are rowcall's."""
    trusted = model.traits.trusted_io
    if not model.traits.takes_categorical:
        inputs = plain(inputs)
    try:
        own = inputs if trusted else {name: copied(array) for name, array in inputs.items()}
        outputs = model.run(own, config=config) if config else model.run(own)  # type: ignore[call-arg]
    except (RowcallError, KeyboardInterrupt):
        raise
    except BaseException as error:  # sys.exit too, which must fail only the request that caused it
        raise ModelError(f"the model raised {type(error).__name__}: {error}") from error
    return outputs if trusted and _has_declared_types(model, outputs) else _checked(model, outputs)


def call_for_job(model: Model, inputs: Tensors, config: str = "") -> Tensors:
    """As `call`, but an output of strings may be a `Categorical`: see `tensors.categorical.labels_of`."""
    token = caller_takes_categorical.set(model.traits.takes_categorical and model.traits.trusted_io)
    try:
        return call(model, inputs, config)
    finally:
        caller_takes_categorical.reset(token)


def method_taking(model: Model, inputs: object) -> Model:
    return model.methods[method_for(model.signatures, inputs)]


def try_example(model: Model, example: object) -> Model:
    """Run the user's example, if there is one, and keep it."""
    if example is not None:
        call(model, rows := model.signature.check(example))
        model.traits = replace(model.traits, example=rows, not_warmed=False)
    return model


def _has_declared_types(model: Model, outputs: Tensors) -> bool:
    """Checked even for trusted outputs, since the cache reads their bytes as the declared type."""
    try:
        for spec, (name, array) in zip(model.signature.outputs, outputs.items(), strict=True):
            if name != spec.name or not (
                spec.is_string if array.dtype.hasobject else array.dtype == spec.dtype
            ):
                return False
    except (ValueError, AttributeError):
        return False
    return True


def _checked(model: Model, outputs: object) -> Tensors:
    specs = model.signature.outputs
    if not isinstance(outputs, Mapping) or any(spec.name not in outputs for spec in specs):
        came = listed(outputs) if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        raise ModelError(f"expected the model to return {listed(s.name for s in specs)} by name, got {came}")
    try:
        arrays = {
            s.name: cast(outputs[s.name], s.dtype, f"output {s.name!r}", takes_none=True).copy()
            for s in specs
        }
    except InvalidInput as error:
        raise ModelError(error) from None
    for spec in () if model.traits.loose_shapes else specs:
        if not spec.fits(shape := arrays[spec.name].shape):
            raise ModelError(
                f"output {spec.name!r}: expected shape {shape_text(spec.shape)}, got {shape_text(shape)}"
            )
    return arrays
