"""One model on several devices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from queue import SimpleQueue

from rowcall import host
from rowcall.errors import InvalidInput, Option
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, call
from rowcall.models.wrapper import Composite, Wrapper
from rowcall.tensors import Tensors
from rowcall.tensors.methods import DEFAULT


class MultiDevice(Wrapper, Composite):
    """A batch goes to the device that has been free the longest."""

    def __init__(self, replicas: Sequence[Model]) -> None:
        super().__init__(replicas[0])
        self._replicas = replicas
        others = [name for name in self.wrapped.methods if name != DEFAULT]
        self._others = {name: MultiDevice([each.methods[name] for each in replicas]) for name in others}
        self.concurrency, self.thread_safe = sum(replica.concurrency for replica in replicas), True
        self.traits = replace(self.traits, trusted_io=True)  # `run` goes through `call`
        self._free_all()
        host.call_after_fork(self._free_all)

    @property
    def methods(self) -> Mapping[str, Model]:
        return {**super().methods, **self._others}

    def _free_all(self) -> None:
        self._free: SimpleQueue[Model] = SimpleQueue()
        for replica in [*self._replicas] * self._replicas[0].concurrency:
            self._free.put(replica)

    def run(self, inputs: Tensors, **config: str) -> Tensors:
        replica = self._free.get()
        try:
            return call(replica, inputs, **config)
        finally:
            self._free.put(replica)

    @property
    def parts(self) -> Sequence[Model]:
        return self._replicas

    def with_parts(self, parts: Sequence[Model]) -> Model:
        return MultiDevice(parts)

    def __reduce__(self) -> tuple[object, ...]:
        return MultiDevice, (self._replicas,)

    def __repr__(self) -> str:
        return f"{repr(self.wrapped)[:-1]}, on {len(self._replicas)} devices>"


def on_each_device(make: Callable[[ModelConfig], Model], config: ModelConfig) -> Model:
    if len(config.devices) < 2:
        return make(config)
    if len({device.kind for device in config.devices}) > 1:  # a row's answer would depend on where it ran
        came = ", ".join(map(str, config.devices))
        raise InvalidInput(Option("device"), f": expected devices of one kind, got {came}")
    return MultiDevice([make(replace(config, device=device)) for device in config.devices])
