"""A model that misbehaves on request, and a view of the processes that run it."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

import rowcall

CRASH, EXIT, HANG, RAISE, WAIT_FOR_FILE = -1, -2, -3, -4, -5


def rows(*values):
    return np.array(values, np.float64)


class Moody(rowcall.Model):
    """y = 2x, with the process and the size of the batch. Files in `folder` tell of it, and steer it."""

    independence = "independent"
    signature = rowcall.Signature(
        [rowcall.TensorSpec("x", "float64", (None,))],
        [rowcall.TensorSpec(name, "float64", (None,)) for name in ("y", "pid", "batch")],
    )

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        self._wait_while("loading")
        if (self.folder / "broken").exists():
            raise OSError("the weights are gone")

    def run(self, inputs):
        x = inputs["x"]
        if (x < 0).any():
            with open(self.folder / "trouble", "a") as file:
                print(os.getpid(), len(x), file=file)
        if CRASH in x:
            ctypes.string_at(0)
        if EXIT in x:
            os._exit(3)
        while HANG in x:
            ctypes.PyDLL(None).sleep(600)  # in native code, holding the GIL
        if RAISE in x:
            raise KeyError("a poisoned row")
        if WAIT_FOR_FILE in x:
            self._wait_while("running")
        return {"y": 2 * x, "pid": np.full(len(x), os.getpid()), "batch": np.full(len(x), len(x))}

    def close(self):
        (self.folder / f"closed-{os.getpid()}").touch()

    def troubles(self):
        """The process and the size of each batch that had a negative row."""
        file = self.folder / "trouble"
        return (
            [tuple(map(int, line.split())) for line in file.read_text().splitlines()] if file.exists() else []
        )

    def _wait_while(self, name):
        while (self.folder / name).exists():
            time.sleep(0.005)


def is_running(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _read(path, how=Path.read_text):
    try:
        return str(how(path))
    except OSError:  # its thread or descriptor has gone
        return ""


def children(pid="self"):
    """Zombies too."""
    stats = [(path.parent.name, _read(path)) for path in Path("/proc").glob("[0-9]*/stat")]
    parent = str(os.getpid() if pid == "self" else pid)
    return {int(child) for child, stat in stats if stat.rpartition(")")[2].split()[1:2] == [parent]}


def segments():
    return [path for path in Path("/proc/self/fd").iterdir() if "memfd:rowcall" in _read(path, Path.readlink)]
