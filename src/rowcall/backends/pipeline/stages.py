"""From a stage of the plan to a model on its device, or on another host."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowcall.backends.onnx.output_shapes import unsqueezed_fingerprint
from rowcall.backends.pipeline.plan import Plan, Stage
from rowcall.backends.unseen import ANY_SPELLING
from rowcall.device import Device
from rowcall.errors import InvalidInput, ModelChanged, ModelError, Option, RowcallError, Unavailable
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, call
from rowcall.models.model_files import ModelFiles
from rowcall.tensors import Tensors, listed

_KINDS = ("cpu", "cuda")
# Batches at one other host: it has the next when it ends one. More would make them smaller, and dearer a row.
_REMOTE_CALLS = 2


@dataclass(frozen=True)
class LoadedStage:
    plan: Stage
    device: Device
    model: Model
    fingerprint: str  # covers the kind of device that computes it, here or on the other host

    @property
    def calls(self) -> int:
        """How many calls of this stage are worth having in flight."""
        return _REMOTE_CALLS if self.device.host else self.model.concurrency

    def run(self, tensors: Tensors) -> Tensors:
        try:
            return call(self.model, {name: tensors[name] for name in self.plan.inputs})
        except ModelChanged:  # the plan says what may answer, so there is no successor to follow
            message = f"{self.plan.name}: {self.device} now serves a model with another fingerprint"
            raise Unavailable(message) from None
        except RowcallError as error:
            raise type(error)(f"{self.plan.name}: ", error) from error.__cause__


def devices_of(plan: Plan, options: ModelConfig) -> dict[str, Device]:
    """`place` comes first. `device` is for the other stages, unless the plan has them on another host."""
    if len(options.devices) > 1:
        raise InvalidInput(
            Option("device"), ": a split model takes one; give each stage its own with ", Option("place")
        )
    devices = {stage.name: Device.parse(stage.device) for stage in plan.stages}
    if options.devices:
        devices = {name: device if device.host else options.one_device for name, device in devices.items()}
    names = {str(number): name for number, name in enumerate(devices)} | {name: name for name in devices}
    placed = set()
    for key, device in (options.place or {}).items():
        name = names.get(str(key).strip().removesuffix(".onnx"))
        if name is None:
            raise InvalidInput(
                Option("place"), f": expected {listed(devices)}, or their numbers from 0, got {key!r}"
            )
        if name in placed:
            raise InvalidInput(Option("place"), f": expected one device for {name}, got two")
        placed.add(name)
        with _naming(name):
            devices[name] = Device.parse(device)
    for name, device in devices.items():
        if device.kind not in (*_KINDS, "remote") or (device.kind == "remote") != bool(device.host):
            raise InvalidInput(
                f"{name}: expected the device 'cpu', 'cuda', 'cuda:N' or a URL such as http://HOST:PORT, "
                f"got {str(device)!r}"
            )
    return devices


def open_stage(folder: Path, stage: Stage, device: Device, options: ModelConfig) -> LoadedStage:
    with _naming(stage.name), ExitStack() as undo:
        model = (
            _remote(stage, device.host, options) if device.host else _local(folder, stage, device, options)
        )
        undo.callback(model.close)
        found = model.pin if device.host else model.fingerprint
        known = [stage.fingerprint(kind) for kind in _KINDS]
        if not options.check_spelling:
            known += [stage.fingerprint(kind, ANY_SPELLING) for kind in _KINDS]
        if found not in (*known, *map(unsqueezed_fingerprint, known)):
            raise ModelError(
                f"{device.host or folder / stage.file} is not the plan's stage: expected the fingerprint "
                f"{known[0]}, got {found or 'none'}"
            )
        inputs, outputs = (
            {s.name for s in side} for side in (model.signature.inputs, model.signature.outputs)
        )
        if wrong := sorted((inputs ^ set(stage.inputs)) | (set(stage.outputs) - outputs)):
            raise ModelError(f"the plan and {stage.file} disagree on the tensors {listed(wrong)}")
        undo.pop_all()
    return LoadedStage(stage, device, model, found)


def _local(folder: Path, stage: Stage, device: Device, options: ModelConfig) -> Any:
    from rowcall.backends.onnx.model import OnnxModel

    config = ModelConfig(device=device, workers=options.workers, check_spelling=options.check_spelling)
    return OnnxModel(ModelFiles(folder / stage.file), config)


def _remote(stage: Stage, url: str, options: ModelConfig) -> Any:
    from rowcall.backends.remote.model import RemoteModel

    # A bare address means the name under which `rowcall serve` offers the stage's file.
    scheme, bare = url.partition(":")[0].removesuffix("s"), url.rstrip("/")
    paths = {"http": "/v2/models/", "grpc": "/", "graphpipe": "/graphpipe/"}
    if scheme in paths and bare.count("/") == 2:
        url = bare + paths[scheme] + stage.name
    return RemoteModel(url, options.api_key, stage.timeout if options.timeout is None else options.timeout)


@contextmanager
def _naming(stage: str) -> Iterator[None]:
    try:
        yield
    except RowcallError as error:
        raise type(error)(f"{stage}: ", error) from error.__cause__
