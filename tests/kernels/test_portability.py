"""The kernels on another CPU, for a user who can write nowhere, and in other processes."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xgboost

import rowcall
from rowcall.checks.budget import AuditBudget

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent.parent
ANSWERS_ON_THE_KERNEL = """
import sys, numpy as np, rowcall
model = rowcall.load("model.ubj")
found = model.form.run({"X": np.load("rows.npy")})
assert (found["prediction"].ravel() == np.load("right.npy")).all() and not model.traits.counters()
"""


@pytest.fixture
def folder(tmp_path):
    rows = np.random.default_rng(0).normal(size=(300, 3))
    trained = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(rows, rows.sum(axis=1))
    trained.save_model(tmp_path / "model.ubj")
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "right.npy", trained.predict(rows))
    return tmp_path


def python(*arguments, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def test_a_cpu_without_avx2(folder):
    plain_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(folder / "cache")}
    show = "from rowcall.kernels.tree_loops import add_trees as k; print(k[np.dtype('f4')].inspect_asm())"
    code = python("-c", ANSWERS_ON_THE_KERNEL + show, folder=folder, **plain_cpu).stdout
    assert "add_trees" in code and "%ymm" not in code and "%zmm" not in code
    files = TESTS / "kernels/test_forest.py", TESTS / "optimizers/test_tabular.py"
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, folder=TESTS.parent, **plain_cpu)


def test_a_user_who_can_write_nowhere(folder):
    """Each folder that Numba would make is a file here, which stops root too."""
    package = Path(rowcall.__file__).parent
    shutil.copytree(package, folder / "rowcall", ignore=shutil.ignore_patterns("__pycache__"))
    (blocked := folder / "rowcall/kernels/__pycache__").touch()
    code = ANSWERS_ON_THE_KERNEL + "print(rowcall.__file__)"
    done = python(
        "-c", code, folder=folder, HOME=str(blocked), XDG_CACHE_HOME=str(blocked), TMPDIR=str(folder)
    )
    assert Path(done.stdout.strip()).parent == folder / "rowcall" and not done.stderr
    assert not list(folder.rglob("*.nb?"))


def test_a_second_model_and_a_second_process_compile_nothing(folder):
    cache = {"NUMBA_CACHE_DIR": str(folder / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    assert "data saved" in python("-c", ANSWERS_ON_THE_KERNEL, folder=folder, **cache).stdout
    rows = np.load(folder / "rows.npy")[:, :2]
    other = xgboost.XGBRegressor(n_estimators=9, max_depth=12, n_jobs=1).fit(rows, rows[:, 0])
    other.save_model(folder / "other.ubj")
    code = ANSWERS_ON_THE_KERNEL + "rowcall.load('other.ubj').form.run({'X': np.ones((999, 4))[:, ::2]})"
    log = python("-c", code, folder=folder, **cache).stdout
    assert "data loaded" in log and "data saved" not in log


def test_a_damaged_cache_is_made_again(folder):
    code = "import numpy as np; from rowcall.kernels.links import exp; assert exp(np.zeros(1)) == 1"
    cache = {"NUMBA_CACHE_DIR": str(folder / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    python("-c", code, folder=folder, **cache)
    (index,) = folder.rglob("*.nbi")
    index.write_bytes(b"")
    assert "data saved" in python("-c", code, folder=folder, **cache).stdout


def test_with_numba_turned_off_a_model_runs_in_its_library(folder):
    code = "import rowcall; print(type(rowcall.load('model.ubj')))"
    done = python("-c", code, folder=folder, NUMBA_DISABLE_JIT="1")
    assert "BoosterModel" in done.stdout and "NUMBA_DISABLE_JIT" in done.stderr


def test_without_numba_a_model_runs_in_its_library(folder):
    code = "import sys; sys.modules['numba'] = None; import rowcall; print(type(rowcall.load('model.ubj')))"
    code += "; rowcall.load('model.ubj', optimize='exact')"
    done = python("-c", code, folder=folder)
    assert "BoosterModel" in done.stdout and "needs Numba" in done.stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_and_in_worker_processes(folder):
    model, rows, right = (
        rowcall.load(folder / "model.ubj"),
        *map(np.load, (folder / "rows.npy", folder / "right.npy")),
    )
    model.wrapped, model._budget = Unusable(model.wrapped), AuditBudget(np.inf)

    def answers(**options):
        with rowcall.Engine(model, **options) as engine:
            np.testing.assert_array_equal(engine.predict(rows)["prediction"], right)

    answers(processes=True, workers=1)
    (child := multiprocessing.get_context("fork").Process(target=answers)).start()
    child.join(60)
    assert child.exitcode == 0


class Unusable:
    """A library that answers nothing, so that an answer shows that the kernel ran."""

    def __init__(self, model):
        self.traits, self.close, self.methods = model.traits, model.close, {}
