import gc
import logging
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # its threads spin, which is very slow beside other tests
# The tests start many short-lived JVMs, which would spend most of their time in the optimising compiler.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SLOW = re.compile(
    r"test_(cluster|manual|text|evidence|short_form|operator_cases|backends|folder)\.py|resnet_50|kserve|browser"
    r"|test_(processes|commands?|resume|remote|pipeline|long_texts)\.py|optimizers/test_images"
    r"|every_kind_of_column|any_sharding_gives|files_objects_and_wrappers"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid) or "minilm" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _own_optimize_store(tmp_path_factory):
    os.environ["ROWCALL_OPTIMIZE_DIR"] = str(tmp_path_factory.mktemp("optimize"))


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """With every library imported, a full collection would stop all threads for over half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def digits():
    """The example model, its rows and labels, and plain ONNX Runtime's answers."""
    import onnxruntime

    folder = Path(__file__).parent.parent / "examples"
    table = np.loadtxt(folder / "digits.csv", delimiter=",", skiprows=1, dtype=np.float32)
    rows = np.ascontiguousarray(table[:, :-1])
    predicted, maps = onnxruntime.InferenceSession(folder / "digits.onnx").run(None, {"X": rows})
    return SimpleNamespace(
        path=folder / "digits.onnx",
        csv=folder / "digits.csv",
        rows=rows,
        labels=table[:, -1].astype(int),
        predicted=predicted,
        probabilities=np.array([[row[label] for label in range(10)] for row in maps], np.float32),
    )


@pytest.fixture(scope="session")
def minilm():
    """Fetches a file of Xenova/all-MiniLM-L6-v2."""
    from huggingface_hub import hf_hub_download

    return lambda name: hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


@pytest.fixture(autouse=True)
def own_log_level():
    """A command that runs in this process sets the level, which would show in later tests' logs."""
    level = (log := logging.getLogger("rowcall")).level
    yield
    log.setLevel(level)
