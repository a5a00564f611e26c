"""Models that stand for another object, and how to find what lies under them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from queue import SimpleQueue

from rowcall import host
from rowcall.errors import InvalidInput, Option
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, call, fingerprint_of, set_verdict, verdict_of, verdict_state
from rowcall.models.verdict import declared
from rowcall.tensors import Signature, Tensors
from rowcall.tensors.select_signature import first_that_fits


class Adapter(Model):
    """A model that runs another object: a function, a module or a model."""

    wrapped: object


class Composite(Model):
    """A model around other models, which can be made again around faster ones."""

    raw: Model | None = None
    """The model that answers its second signature."""

    @cached_property
    def signatures(self) -> Mapping[str, Signature]:
        return {"default": self.signature} | ({"raw": self.raw.signature} if self.raw else {})

    @property
    @abstractmethod
    def parts(self) -> Sequence[Model]:
        """Its network, or a copy of it for each device."""

    @abstractmethod
    def with_parts(self, parts: Sequence[Model]) -> Model: ...


class Replaceable(Model):
    """A model on another host, where it may be replaced at any time."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `ModelChanged` if it has been replaced."""

    @abstractmethod
    def reload(self) -> Model:
        """The model that is in its place now."""


def users_object(model: object) -> object:
    """What the user gave, under rowcall's adapters."""
    return users_object(model.wrapped) if isinstance(model, Adapter) else model


def raw_form_of(model: Model) -> Model | None:
    return model.raw if isinstance(model, Composite) else None


def form_taking(model: Model, inputs: object) -> Model:
    """The model, or its raw form if the inputs fit only that."""
    raw = raw_form_of(model)
    return first_that_fits(lambda form: form.signature.check(inputs), model, raw)[0] if raw else model


def upstream_of(model: Model) -> Replaceable | None:
    """The remote model under the adapters, if its fingerprint shows when it is replaced."""
    inner = users_object(model)
    return inner if isinstance(inner, Replaceable) and inner.fingerprint else None


def reloaded(model: Model) -> Model:
    """For a model that has an upstream: its replacement, with the same options."""
    if isinstance(model, WithOptions):
        return WithOptions(reloaded(model.wrapped), *model.options)
    assert isinstance(model, Replaceable)
    return model.reload()


class WithRawForm(Adapter, Composite):
    """A model of tensors with a second signature, which `make(network)` answers with the same weights.

    `make` is pickled, and is called again around each copy or faster form of the network.
    """

    wrapped: Model
    raw: Model

    def __init__(self, network: Model, make: Callable[[Model], Model]) -> None:
        self.wrapped, self.make, self.raw = network, make, make(network)
        _copy_attributes(network, self)
        files = dict.fromkeys((*self.traits.files, *self.raw.traits.files))
        self.traits = replace(self.traits, files=tuple(files))

    def run(self, inputs: Tensors) -> Tensors:
        return self.wrapped.run(inputs)

    @property
    def parts(self) -> Sequence[Model]:
        return [self.wrapped]

    def with_parts(self, parts: Sequence[Model]) -> Model:
        return WithRawForm(parts[0], self.make)

    def replicate(self) -> Model:
        copy = self.wrapped.replicate()
        return self if copy is self.wrapped else WithRawForm(copy, self.make)

    def close(self) -> None:
        self.raw.close()
        self.wrapped.close()

    def __reduce__(self) -> tuple[object, ...]:
        return WithRawForm, (self.wrapped, self.make), verdict_state(self)

    def __repr__(self) -> str:
        return repr(self.wrapped)


class WithOptions(Adapter, Composite):
    """A model with `load`'s options applied, so that the user's own object is not changed."""

    wrapped: Model

    def __init__(
        self, model: Model, outputs: Sequence[str] | None = None, independence: str = "auto"
    ) -> None:
        self.wrapped, self.options = model, (outputs, independence)
        _copy_attributes(model, self)
        if raw := raw_form_of(model):  # `outputs` is for the first signature that has them
            own = outputs if _has_outputs(raw, outputs) and not _has_outputs(model, outputs) else None
            self.raw = WithOptions(raw, own, independence)
            outputs = None if own else outputs
        specs = {spec.name: spec for spec in model.signature.outputs}
        self._names = model.signature.select(outputs)
        self.signature = Signature(model.signature.inputs, [specs[name] for name in self._names])
        if model.fingerprint is not None and outputs:
            self.fingerprint = fingerprint_of(b"", model.fingerprint, outputs)
        if independence != "auto":
            set_verdict(self, declared(independence, self.signature, random=verdict_of(model).random))

    def run(self, inputs: Tensors, **config: str) -> Tensors:
        outputs = self.wrapped.run(inputs, **config)
        return {name: outputs[name] for name in self._names}

    @property
    def parts(self) -> Sequence[Model]:
        return [self.wrapped]

    def with_parts(self, parts: Sequence[Model]) -> Model:
        return WithOptions(parts[0], *self.options)

    def replicate(self) -> Model:
        copy = self.wrapped.replicate()
        return self if copy is self.wrapped else WithOptions(copy, *self.options)

    def close(self) -> None:
        self.wrapped.close()

    def __repr__(self) -> str:
        return repr(self.wrapped)


class MultiDevice(Composite):
    """One model on several devices. A batch goes to the device that has been free the longest."""

    def __init__(self, replicas: Sequence[Model]) -> None:
        self._replicas = replicas
        _copy_attributes(replicas[0], self)
        if raw_forms := list(filter(None, map(raw_form_of, replicas))):
            self.raw = MultiDevice(raw_forms)
        self.concurrency, self.thread_safe = sum(replica.concurrency for replica in replicas), True
        self.traits = replace(self.traits, trusted_io=True)  # `run` goes through `call`
        self._free_all()
        host.call_after_fork(self._free_all)

    def _free_all(self) -> None:
        self._free: SimpleQueue[Model] = SimpleQueue()
        for replica in [*self._replicas] * self._replicas[0].concurrency:
            self._free.put(replica)

    def run(self, inputs: Tensors, config: str = "") -> Tensors:
        replica = self._free.get()
        try:
            return call(replica, inputs, config)
        finally:
            self._free.put(replica)

    @property
    def parts(self) -> Sequence[Model]:
        return self._replicas

    def with_parts(self, parts: Sequence[Model]) -> Model:
        return MultiDevice(parts)

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def __reduce__(self) -> tuple[object, ...]:
        return MultiDevice, (self._replicas,)

    def __repr__(self) -> str:
        return f"{repr(self._replicas[0])[:-1]}, on {len(self._replicas)} devices>"


def on_each_device(make: Callable[[ModelConfig], Model], config: ModelConfig) -> Model:
    if len(config.devices) < 2:
        return make(config)
    if len({device.kind for device in config.devices}) > 1:  # a row's answer would depend on where it ran
        came = ", ".join(map(str, config.devices))
        raise InvalidInput(Option("device"), f": expected devices of one kind, got {came}")
    return MultiDevice([make(replace(config, device=device)) for device in config.devices])


def _has_outputs(model: Model, names: Sequence[str] | None) -> bool:
    return set(names or ()) <= {spec.name for spec in model.signature.outputs}


def _copy_attributes(source: Model, target: Model) -> None:
    for name in Model.__annotations__:
        setattr(target, name, getattr(source, name))
