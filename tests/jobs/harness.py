"""Function models, and the real command."""

import subprocess
import sys
import threading

import rowcall
from rowcall import Signature, TensorSpec

COMMAND = [sys.executable, "-m", "rowcall"]


def command(*arguments, status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def model_of(function, takes=(None, 2), gives=(None,), classes=None, **options):
    """A float64 model from `x` to `y`."""
    signature = Signature([TensorSpec("x", float, takes)], [TensorSpec("y", float, gives)])
    model = rowcall.load(function, signature=signature, **options)
    model.classes = classes
    return model


def total(x):
    if (x == -1).any():
        raise ValueError("a poisoned row")
    return x.sum(axis=1)


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "rowcall-read"]
