"""`load`'s options, checked once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from rowcall.device import Device
from rowcall.errors import InvalidInput
from rowcall.models.probe.experiment import WORDS
from rowcall.tensors import Signature, listed

POOLINGS = ("mean", "cls", "max", "last", "mean_sqrt_len", "weighted_mean")

# Whom each option is for, unless it is for every model.
_MEANT_FOR = {
    "devices": "an ONNX, PyTorch or text model that rowcall loads itself",
    "signature": "a callable, a module or an estimator",
    "place": "a folder written by `rowcall split`",
    "pooling": "an embedding model",
    "normalize": "an embedding model",
    "api_key": "a URL",
    "timeout": "a URL",
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    outputs: list[str] | None = None
    independence: str = "auto"
    devices: tuple[Device, ...] = ()  # none, unless the user chose
    signature: Signature | None = None
    example: object = None
    place: Mapping[str | int, str | Device] | None = None
    pooling: str | None = None
    normalize: bool | None = None
    api_key: str | None = None
    timeout: float | None = None
    workers: int | None = None  # how many of an engine's threads will share the CPUs

    def __post_init__(self) -> None:
        if self.independence not in WORDS:
            raise InvalidInput(f"independence: expected one of {listed(WORDS)}, got {self.independence!r}")
        if not isinstance(self.signature, Signature | None):
            kind = type(self.signature).__name__
            raise InvalidInput(f"signature: expected a rowcall.Signature, got a {kind}")
        if self.pooling not in (None, *POOLINGS):
            raise InvalidInput(f"pooling: expected one of {listed(POOLINGS)}, got {self.pooling!r}")
        if not isinstance(self.normalize, bool | None):
            raise InvalidInput(f"normalize: expected True or False, got {self.normalize!r}")
        if not isinstance(self.place, Mapping | None):
            raise InvalidInput(f"place: expected a dict from stages to devices, got {self.place!r}")

    @classmethod
    def of(
        cls, *, outputs: Iterable[str] | str | None = None, device: object = None, **others: Any
    ) -> "LoadOptions":
        """From the forms in which users give them."""
        names = list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs or ())) or None
        devices = device if isinstance(device, list | tuple) else [] if device is None else [device]
        if device is not None and not devices:
            raise InvalidInput("device: expected at least one, got none")
        return cls(outputs=names, devices=tuple(map(Device.parse, devices)), **others)

    @property
    def device(self) -> Device:
        """The one that a backend runs on. `load` makes a model for each of several."""
        device = self.devices[0] if self.devices else Device()
        if device.kind not in ("cpu", "cuda") or (device.kind == "cpu" and device.index):
            raise InvalidInput(f"device: expected 'cpu', 'cuda' or 'cuda:N', got {str(device)!r}")
        return device

    def allow(self, model: object, *names: str) -> None:
        """Refuse the other options, which would otherwise be ignored in silence."""
        for name in (field.name for field in fields(self) if field.name in _MEANT_FOR):
            value = getattr(self, name)
            given = any(device != Device() for device in value) if name == "devices" else value is not None
            if given and name not in names:
                option = name.replace("devices", "device")
                raise InvalidInput(f"{option}= is for {_MEANT_FOR[name]}, got {model}")
