"""`python -m tests.fuzz [SECONDS] [TARGET...]`: each parser under atheris for that long, in its own process.

An input that breaks a target is kept in a folder that is named at the end. To see it again, pass its bytes
to the function of that name.
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

MEMORY_MB, SECONDS_AN_INPUT, LONGEST_INPUT = 1024, 10, 4096
# pyarrow allocates what a page's header declares, up to 2 GiB, before it finds the page too short.
MORE_MEMORY_MB = {"parquet_file": 5120}


def fuzz(name, seconds, folder):
    import atheris

    # Numba compiles the loops afresh, from their plain bytecode, and they raise for an index out of range.
    os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(folder.parent / "numba"))
    loops = [f"rowcall.kernels.{name}" for name in ("tree_loops", "shap_loops", "columns")]
    with atheris.instrument_imports(include=["rowcall"], exclude=loops):
        from tests.fuzz.targets import TARGETS
    target, seeds = TARGETS[name]
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed)
        target(seed)  # compiling takes longer than an input may

    def run(data):
        """Fuzzing goes on past an exception, and keeps the shortest input for each place that raised one."""
        try:
            target(data)
        except Exception as error:
            places = [
                f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename
            ]
            kept = (
                folder / f"found-{type(error).__name__}-{Path(places[-1].filename).stem}-{places[-1].lineno}"
            )
            if not kept.exists() or len(data) < kept.stat().st_size:
                kept.write_bytes(data)

    logging.disable()
    tempfile.tempdir = str(folder)  # libFuzzer ends the process without Python's cleaning up
    memory = MORE_MEMORY_MB.get(name, MEMORY_MB)
    limits = [f"-rss_limit_mb={memory}", f"-timeout={SECONDS_AN_INPUT}", f"-max_len={LONGEST_INPUT}"]
    atheris.Setup(
        [name, str(corpus), f"-max_total_time={seconds}", f"-artifact_prefix={folder}/found-", *limits], run
    )
    atheris.Fuzz()


def main(seconds="30", *names):
    from tests.fuzz.targets import TARGETS

    root, failed = Path(tempfile.mkdtemp(prefix="rowcall-fuzz-")), False
    for name in names or TARGETS:
        (folder := root / name).mkdir()
        with (folder / "log").open("w") as log:
            command = [sys.executable, "-m", "tests.fuzz", "--one", name, seconds, folder]
            status = subprocess.run(command, stdout=log, stderr=log, timeout=int(seconds) + 300).returncode
        found = sorted(path.name for path in folder.glob("found-*"))
        last = (folder / "log").read_text(errors="replace").splitlines()[-1]
        print(f"{name}: {last}", *found, sep="\n  ", flush=True)
        failed |= bool(found or status)
    if failed:
        sys.exit(f"The inputs and logs are in {root}")
    shutil.rmtree(root)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        fuzz(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        main(*sys.argv[1:])
