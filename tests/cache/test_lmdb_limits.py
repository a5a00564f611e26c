"""Where LMDB's own locking does not reach."""

import os
import random
import subprocess
import sys
from contextlib import suppress

from rowcall.cache.generation import Generation, new_name, seal
from tests.cache.worker import session

READER = """
import sys
from pathlib import Path
from rowcall.cache.generation import Generation

generation, keys, hits = Generation(Path(sys.argv[1]), writable=False), [b"%d" % n for n in range(20_000)], 0
while hits < 10:
    found, _, damaged = generation.get(keys)
    assert not damaged and len(found) in (0, len(keys)), (damaged, len(found))
    hits += bool(found)
"""
# What LMDB holds for a process: the environment, and a lock on the byte at its id.
NAMESAKE = """
import fcntl, lmdb, sys
environment, lock = lmdb.open(sys.argv[1], subdir=False), open(sys.argv[1] + "-lock", "r+b")
fcntl.lockf(lock, fcntl.LOCK_EX, 1, int(sys.argv[2]))
print(flush=True)
sys.stdin.read()
"""


def test_a_reader_that_may_not_write_survives_a_writer(tmp_path):
    generation = Generation(tmp_path / new_name(1, 1 << 28), writable=True, new=True)
    keys, chooser = [b"%d" % n for n in range(20_000)], random.Random(0)
    generation.put((key, seal(key, (b"",))) for key in keys)
    with subprocess.Popen([sys.executable, "-c", READER, generation.path]) as reader:
        while reader.poll() is None:
            some = chooser.sample(keys, 30)
            generation.put([(key, seal(key, (bytes(chooser.choice([9, 200, 900])),))) for key in some])
            with suppress(subprocess.TimeoutExpired):
                reader.wait(0.002)
    assert reader.returncode == 0


def test_a_process_with_the_same_id_in_another_container(tmp_path, caplog):
    session(tmp_path, 0, 100)
    argv = [sys.executable, "-c", NAMESAKE, next(tmp_path.glob("*.mdb")), str(os.getpid())]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namesake:
        namesake.stdout.readline()
        assert [session(tmp_path, 0, 100) for _ in range(2)] == [100, 0]
    assert "perhaps in another container" in caplog.text
