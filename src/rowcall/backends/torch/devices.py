"""Copying a batch to a device and back."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rowcall import host
from rowcall.backends.torch.conversion import Tensor, widened
from rowcall.device import Device
from rowcall.errors import ModelError
from rowcall.tensors import Array, Tensors, row_count

Forward = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class Cpu:
    def __init__(self) -> None:
        self.target = torch.device("cpu")
        if torch.get_num_threads() > host.usable_cpus():  # PyTorch counts cores, and ignores a quota
            torch.set_num_threads(host.usable_cpus())

    def run(self, forward: Forward, inputs: Tensors) -> Tensors:
        """Copies both ways: a module may write to its input, and may return a buffer of its own."""
        outputs = forward({name: torch.from_numpy(array.copy()) for name, array in inputs.items()})
        return {name: t.to(widened(t.dtype)).numpy(force=True).copy() for name, t in outputs.items()}


class Gpu:
    """One thread at a time is inside the module. Meanwhile the others join and send their batches.

    All use one stream: another for the copies gained nothing.
    """

    def __init__(self, device: Device) -> None:
        index, count = device.index or 0, torch.cuda.device_count()
        if index >= count:
            cause = (
                f"PyTorch finds {count} GPUs" if torch.version.cuda else "this PyTorch is built without CUDA"
            )
            raise ModelError(f"{device} is absent: {cause}")
        self.target = torch.device("cuda", index)
        self._inside = threading.Lock()

    def run(self, forward: Forward, inputs: Tensors) -> Tensors:
        with torch.cuda.stream(stream := torch.cuda.default_stream(self.target)):
            tensors = {name: self._sent(array) for name, array in inputs.items()}
            with self._inside:  # until its outputs are on their way, since they may be the module's buffers
                outputs = forward(tensors)
                back = {n: t.to(widened(t.dtype)).to("cpu", non_blocking=True) for n, t in outputs.items()}
                done = stream.record_event()
        done.synchronize()
        return {name: tensor.numpy().copy() for name, tensor in back.items()}  # frees the pinned memory

    def _sent(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array) if array.flags.writeable and array.flags.c_contiguous else None
        if tensor is None or not tensor.is_pinned():
            tensor = _pinned(array.shape, array.dtype)
            tensor.numpy()[...] = array
        return tensor.to(self.target, non_blocking=True)


def join_pinned(parts: Sequence[Tensors]) -> Tensors:
    """`join_rows`, into memory that a GPU reads directly. PyTorch reuses it, so no page is new."""
    rows = sum(map(row_count, parts))
    return {
        name: np.concatenate(
            [part[name] for part in parts], out=_pinned((rows, *array.shape[1:]), array.dtype).numpy()
        )
        for name, array in parts[0].items()
    }


def _pinned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
