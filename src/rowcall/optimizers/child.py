"""Runs a trial in a process of its own, so that a converter's crash or memory is not the caller's."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import msgspec

from rowcall.errors import RowcallError
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.models.optimization_record import Trial
from rowcall.models.pickling import pickled
from rowcall.optimizers.bounds import Bounds
from rowcall.optimizers.candidates.candidate import Candidate
from rowcall.optimizers.check_rows import CheckRows
from rowcall.optimizers.trial import run_trial

TIMEOUT = 1800  # seconds
_PROGRAM = (
    "import sys; folder, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from rowcall.optimizers.child import main; main(folder)"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


def trial_in_child(
    model: Model, candidate: Candidate, rows: CheckRows, bounds: Bounds, folder: Path
) -> Trial:
    """The candidate's files are left in `folder`, which is made here."""
    failed = partial(Trial, candidate=candidate.name, level=candidate.level, status="failed")
    task, result, output = (_beside(folder, kind) for kind in ("task", "result", "output"))
    folder.mkdir()
    try:
        with task.open("wb") as file:
            for part in (model, (candidate, rows, bounds)):
                file.write(pickled(part, "the model", "a child process"))
    except RowcallError as error:
        return failed(reason=str(error))
    command = [sys.executable, "-c", _PROGRAM, str(folder), *map(os.path.abspath, sys.path)]
    with (
        output.open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=os.environ | _ONE_THREAD
        ) as child,
    ):
        try:
            status = child.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            return failed(reason=f"it was not done after {TIMEOUT} seconds")
        finally:
            child.kill()
    task.unlink()
    if status == 0 and result.exists():
        return msgspec.json.decode(result.read_bytes(), type=Trial)
    if status < 0:
        return failed(reason=f"its process died of signal {-status} ({signal.strsignal(-status)})")
    last = output.read_text(errors="replace").strip().rpartition("\n")[2]
    return failed(reason=f"its process exited with status {status}" + f": {last:.300}" * bool(last))


def main(name: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    folder = Path(name)
    with _beside(folder, "task").open("rb") as task:
        model, (candidate, rows, bounds) = _KeepingFiles(task).load(), pickle.load(task)
    trial = run_trial(model, candidate, rows, bounds, folder)
    _beside(folder, "result").write_bytes(msgspec.json.encode(trial))
    os._exit(0)


class _KeepingFiles(pickle.Unpickler):
    """A model drops its files' bytes once it has loaded, but a candidate is built from them."""

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        return partial(ModelFiles, keep=True) if found is ModelFiles else found


def _beside(folder: Path, kind: str) -> Path:
    return folder.with_name(f"{folder.name}.{kind}")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
