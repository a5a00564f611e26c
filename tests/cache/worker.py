"""A process that asks for rows through a cache, checks every answer, and prints what it computed.

Arguments: the folder, its size, the first row, and the number of rows.
"""

import sys

import numpy as np

import rowcall
from rowcall.engine.job_engine import JobEngine


class Spread(rowcall.Model):
    """Gives each id 200 bytes that follow from it."""

    independence, fingerprint = "independent", "spread-1"
    signature = rowcall.Signature(
        [rowcall.TensorSpec("id", "int64", (None,))], [rowcall.TensorSpec("y", "int64", (None, 25))]
    )

    def run(self, inputs):
        return {"y": inputs["id"][:, None] * 1_000_003 + np.arange(25)}


def ask(engine, start, count):
    """The number of rows that had to be computed."""
    before = engine.stats().rows_computed
    for first in range(start, start + count, 500):
        ids = {"id": np.arange(first, min(first + 500, start + count))}
        assert np.array_equal(engine.predict(ids)["y"], Spread().run(ids)["y"])
    return engine.stats().rows_computed - before


def session(folder, start, count, size=None):
    with JobEngine(Spread(), cache=rowcall.Cache(folder, max_bytes=size)) as engine:
        return ask(engine, start, count)


if __name__ == "__main__":
    size, start, count = map(int, sys.argv[2:])
    print(session(sys.argv[1], start, count, size))
