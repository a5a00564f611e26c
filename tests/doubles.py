"""Models that a test can watch and hold up."""

import threading

import numpy as np

import rowcall
from rowcall import Signature, TensorSpec

WAIT = 20  # seconds; only a failing test waits this long


def rows(*values, width=2):
    return np.repeat(np.array(values, np.float32)[:, None], width, axis=1)


class Scaler(rowcall.Model):
    """y = factor * x and z = x + 1. It records its batches, raises on -1, and waits while `gate` is shut."""

    independence = "independent"
    thread_safe = True

    def __init__(self, factor=2, outputs="yz", held=False):
        specs = [TensorSpec(name, "float32", (None, None)) for name in ("x", *outputs)]
        self.signature = Signature(specs[:1], specs[1:])
        self.factor, self.batches, self.threads, self.closed = factor, [], [], False
        self.gate, self._entered = threading.Event(), threading.Semaphore(0)
        if not held:
            self.gate.set()

    def run(self, inputs):
        x = inputs["x"]
        self.batches.append(x[:, 0].tolist())
        self.threads.append(threading.current_thread())
        self._entered.release()
        assert self.gate.wait(WAIT)
        if (x == -1).any():
            raise ValueError("a poisoned row")
        return {"y": x * self.factor, "z": x + 1, "w": -x}

    def wait_until_entered(self):
        assert self._entered.acquire(timeout=WAIT)

    def close(self):
        self.closed = True


def occupied(model=None, **options):
    """An engine whose only worker is inside the model, so that what is submitted next must queue."""
    model = model or Scaler(held=True)
    engine = rowcall.Engine(model, workers=1, **options)
    first = engine.submit(rows(0))
    model.wait_until_entered()
    return engine, model, first
