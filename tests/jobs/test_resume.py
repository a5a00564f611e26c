"""With a cache, a job computes only the rows that it has not stored."""

import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from rowcall.cache.upkeep import survey
from tests.jobs.harness import COMMAND

MODEL = """
import gc, os, threading
import rowcall
from rowcall import Signature, TensorSpec
from rowcall.cache.store import Store

class Doubler(rowcall.Model):
    signature = Signature([TensorSpec("x", float, [None])], [TensorSpec("y", float, [None])])
    fingerprint, independence = "doubler", "independent"

    def run(self, inputs):
        x = inputs["x"]
        if x.max() >= float(os.environ.get("HANG_FROM", "inf")):
            # Writes trail the answers, so wait for them instead of for a time.
            for store in [thing for thing in gc.get_objects() if type(thing) is Store]:
                store.flush()
            os.write(1, b"stuck\\n")
            threading.Event().wait()
        with open("computed", "ab", buffering=0) as file:
            file.write(x.tobytes())
        return {"y": 2 * x}

model = Doubler()
"""
PREDICT = [*COMMAND, "predict", "doubler.py:model", "in.npy", "-o", "out.parquet", "--cache", "cache"]
FIRST = 1000  # Above any row that is made up to warm the model.


@pytest.fixture
def computed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "doubler.py").write_text(MODEL)

    def run(rows):
        """The numbers, from 0, of the rows that a whole job gave to the model."""
        values = FIRST + np.arange(float(rows))
        np.save("in.npy", values)
        (tmp_path / "computed").write_bytes(b"")
        subprocess.run(PREDICT, check=True)
        assert pq.read_table("out.parquet")["y"].to_pylist() == (2 * values).tolist()
        return sorted(int(x) - FIRST for x in np.fromfile("computed") if x >= FIRST)

    return run


def test_an_input_that_has_grown(computed):
    assert computed(300) == list(range(300))
    assert computed(350) == list(range(300, 350))


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_job_that_was_killed(computed, tmp_path, monkeypatch):
    np.save("in.npy", FIRST + np.arange(20_000.0))
    monkeypatch.setenv("HANG_FROM", str(FIRST + 19_999))
    with subprocess.Popen(PREDICT, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"stuck")
        finally:
            process.kill()
    monkeypatch.delenv("HANG_FROM")
    assert not (tmp_path / "out.parquet").exists()
    stored = sum(survey(tmp_path / "cache").rows.values())
    assert 0 < stored < 20_000
    assert len(computed(20_000)) == 20_000 - stored
