"""Real files, real processes and real faults."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import lmdb
import numpy as np
import pytest

import rowcall
from rowcall import Cache
from rowcall.cache import upkeep, writer
from rowcall.engine.job_engine import JobEngine
from tests.cache import worker
from tests.cache.format_1 import ask_everything
from tests.cache.worker import Spread, ask, session
from tests.doubles import WAIT, Scaler, rows
from tests.serving import Client, command, post, until
from tests.test_command import run

MIB = 1 << 20


def argv(folder, start, count, size=64 * MIB):
    return [sys.executable, worker.__file__, *map(str, (folder, size, start, count))]


def data_files(folder):
    return sorted(folder.glob("*.mdb"))


def disk_size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def faults(messages):
    return [message for message in messages if "cheaper than its cache" not in message]


def test_processes_create_and_share_a_folder_at_once(tmp_path):
    folder = tmp_path / "new" / "cache"
    children = [
        subprocess.Popen(argv(folder, 1000 * n, 3000), stderr=subprocess.PIPE, text=True) for n in range(4)
    ]
    assert [faults(child.communicate()[1].splitlines()) for child in children] == [[]] * 4
    assert (session(folder, 0, 6000), len(data_files(folder))) == (0, 1)


def test_engines_see_each_others_rows_while_open(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "cache")
    with rowcall.Engine(Spread(), cache=tmp_path / "cache") as engine:
        assert session(tmp_path / "link", 0, 100) == 100
        subprocess.run(argv(tmp_path / "cache", 100, 100), check=True)
        assert ask(engine, 0, 300) == 100
        run("cache", "clear", tmp_path / "cache")
        assert ask(engine, 1000, 50) == 50
    assert session(tmp_path / "cache", 1000, 50) == 0


def test_a_forked_child_can_use_the_folder_that_its_parent_has_open(tmp_path):
    code = """
import os, sys, rowcall
from tests.cache.format_1 import ask_everything
from tests.cache.worker import *
session(sys.argv[1], 0, 100)
with rowcall.Engine(Spread(), cache=sys.argv[1]) as engine:
    if not os.fork():
        print(session(sys.argv[1], 0, 150), flush=True)
        os._exit(0)
    os.wait()
    print(ask(engine, 0, 160))
"""
    root = Path(__file__).parents[2]
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=root, timeout=60) == b"50\n10\n"
    )


def test_forking_beside_a_busy_cache_hangs_no_child(tmp_path):
    code = """
import os, signal, sys, threading, rowcall
from tests.cache.worker import *
engine = rowcall.Engine(Spread(), cache=sys.argv[1])
busy = threading.Thread(target=ask, args=(engine, 0, 100_000))
busy.start()
while busy.is_alive():
    os.fork() or os._exit(0)
    os.wait()
"""
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", code, tmp_path], cwd=root, timeout=100).returncode == 0


def test_the_size_is_bounded_and_rows_in_use_stay(tmp_path):
    with JobEngine(Spread(), cache=Cache(tmp_path, max_bytes=4 * MIB)) as engine:
        store = engine._dispatcher._scopes.store
        ask(engine, 0, 200)
        for start in range(1000, 31_000, 1000):
            ask(engine, start, 1000)
            assert ask(engine, 0, 100) == 0
            until(lambda: not (store._writer.queued or store._writer.writing))
            assert disk_size(tmp_path) <= 4 * MIB
    assert [session(tmp_path, *span) for span in ((0, 100), (30_000, 1000), (100, 100))] == [0, 0, 100]
    session(tmp_path, 50_000, 20_000)  # with no size given, the folder keeps its own
    assert disk_size(tmp_path) <= 4 * MIB
    session(tmp_path, 90_000, 10, size=MIB)
    assert disk_size(tmp_path) <= MIB


def test_a_small_folder_has_a_small_queue(tmp_path):
    with rowcall.Engine(Scaler(), cache=Cache(tmp_path, max_bytes=MIB // 2, namespace="a")) as engine:
        engine.predict(rows(0))
        engine._dispatcher.flush()
        with engine._dispatcher._scopes.store._folder._generations[0]._shared.writing:  # the disk hangs
            for start in range(1, 500, 10):
                engine.predict(rows(*range(start, start + 10), width=3000))  # 12 MB of results in all
            assert engine.stats().cache_writes_dropped > 300


def test_memory_is_bounded_and_rows_in_use_stay():
    with rowcall.Engine(Spread(), cache=Cache(max_bytes=4 * MIB)) as engine:
        ask(engine, 0, 100)
        tracemalloc.start()
        for start in range(1000, 40_000, 1000):
            ask(engine, start, 1000)
            assert ask(engine, 0, 100) == 0
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert ask(engine, 1000, 100) == 100
    assert held <= 4 * MIB


@pytest.mark.parametrize("kind", [rowcall.Engine, JobEngine])
def test_when_the_disk_falls_behind_a_server_drops_writes_and_a_job_waits(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(writer, "_MAX_QUEUED", 100_000)
    session(tmp_path, 0, 1)
    hold = "import lmdb, sys; lock = lmdb.open(sys.argv[1], subdir=False).begin(write=True)\n"
    hold += "print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        kind(Spread(), cache=tmp_path) as engine,
        subprocess.Popen([sys.executable, "-c", hold, data_files(tmp_path)[0]], **pipes) as holder,
    ):
        holder.stdout.readline()
        try:
            for start in range(1, 1501, 500):
                future = engine.submit(np.arange(start, start + 500))
                future.exception(0.5 if kind is JobEngine else WAIT)
            waited = False
        except TimeoutError:
            waited = True
        holder.communicate(b"\n")
        assert ask(engine, 1, start + 499) == 0 or waited
    dropped = engine.stats().cache_writes_dropped
    assert (waited, dropped > 0) == (kind is JobEngine, kind is not JobEngine)
    assert session(tmp_path, 1, start + 499) == dropped


def test_kill_9_in_the_middle_of_writing(tmp_path, caplog):
    with rowcall.Engine(Spread(), cache=tmp_path) as survivor:
        ask(survivor, -10, 10)
        until(lambda: data_files(tmp_path))
        for turn in range(1, 4):
            with subprocess.Popen(argv(tmp_path, 0, 10**8, size=4 << 30), stderr=subprocess.DEVNULL) as child:
                try:
                    until(lambda turn=turn: data_files(tmp_path)[0].stat().st_size > turn * 8 * MIB)
                finally:
                    child.send_signal(signal.SIGKILL)
        ask(survivor, -20, 10)  # the write lock of a dead process does not hold it up
    assert (session(tmp_path, -20, 1020), faults(caplog.messages)) == (0, [])
    assert run("cache", "check", tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:100], "header"),
        (lambda data: b"", "empty"),
        (lambda data: data[:44] + b"\x0c" + data[45:], "header"),
        (lambda data: data[:4188] + b"\x02" + data[4189:], "header"),
        (lambda data: data[:130] + b"\x01" + data[131:], "header"),
        (lambda data: b"\xa5" * 8192 + data[8192:], "header"),
    ],
)
def test_a_damaged_file_is_replaced_with_one_warning(tmp_path, caplog, damage, cause):
    session(tmp_path, 0, 1000)
    (tmp_path / "notes.mdb").write_text("mine")
    path = data_files(tmp_path)[1]
    path.write_bytes(damage(path.read_bytes()))
    assert cause in run("cache", "check", tmp_path).stdout
    assert [session(tmp_path, 0, 1000) for _ in range(2)] == [1000, 0]
    assert [cause in message for message in faults(caplog.messages)] == [True]
    assert (tmp_path / "notes.mdb").read_text() == "mine"


def test_a_flipped_bit_costs_one_row(tmp_path, caplog):
    session(tmp_path, 0, 100)
    (path,) = data_files(tmp_path)
    value = Spread().run({"id": np.array([42])})["y"].tobytes()
    path.write_bytes(path.read_bytes().replace(value, value[:-1] + bytes([value[-1] ^ 4])))
    assert "1 of its values" in run("cache", "check", tmp_path).stdout
    assert [session(tmp_path, 0, 100) for _ in range(2)] == [1, 0]
    assert ["checksum" in message for message in faults(caplog.messages)] == [True]


def test_a_value_under_another_rows_key_is_not_believed(tmp_path):
    session(tmp_path, 0, 2)
    with lmdb.open(str(data_files(tmp_path)[0]), subdir=False) as env, env.begin(write=True) as transaction:
        *_, (key, _), (_, other) = transaction.cursor()
        transaction.put(key, other)
    assert session(tmp_path, 0, 2) == 1


def in_own_mounts(*commands):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this needs a mount namespace")
    script = " && ".join(c if isinstance(c, str) else shlex.join(map(str, c)) for c in commands)
    result = subprocess.run([*unshare, "sh", "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split(), faults(result.stderr.splitlines())


@pytest.mark.parametrize("free", [0, 8192, 20_480, 300_000])
def test_a_full_disk(tmp_path, free):
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    fill = ["fallocate", "-l", MIB - free, tmp_path / "filler"]
    computed, warnings = in_own_mounts(mount, fill, argv(tmp_path, 0, 20_000))
    assert computed == ["20000"]
    assert ["No space" in warning or "full" in warning for warning in warnings] == [True]


def test_a_read_only_folder_still_gives_its_rows(tmp_path):
    session(tmp_path, 0, 600)
    mount = ["mount", "--bind", "-o", "ro", tmp_path, tmp_path]
    computed, warnings = in_own_mounts(mount, argv(tmp_path, 0, 1000))
    assert (computed, ["Read-only" in warning for warning in warnings]) == (["400"], [True])


@pytest.fixture
def one_commit(monkeypatch):
    """The pages then lie alike, however long the session takes."""
    monkeypatch.setattr(writer, "_LINGER", WAIT)


@pytest.mark.parametrize("seed", range(4))
def test_check_finds_garbage_over_inner_pages_and_survives(tmp_path, seed, one_commit):
    session(tmp_path, 0, 3000)
    (path,) = data_files(tmp_path)
    data, random = bytearray(path.read_bytes()), np.random.default_rng(seed)
    for page in random.integers(2, len(data) // 4096, 20):
        data[page * 4096 + 16 * (seed % 2) : (page + 1) * 4096] = random.bytes(4096 - 16 * (seed % 2))
    path.write_bytes(data)
    result = run("cache", "check", tmp_path)
    assert (result.returncode, f"{path.name} is damaged" in result.stdout) == (1, True)
    assert run("cache", "check", tmp_path, "--repair").returncode == 0
    assert session(tmp_path, 0, 3000) == 3000


def test_garbage_that_ends_one_process_does_not_end_the_next(tmp_path, one_commit):
    session(tmp_path, 0, 3000)
    (path,) = data_files(tmp_path)
    data, random = bytearray(path.read_bytes()), np.random.default_rng(1)
    for page in range(2, len(data) // 4096):
        if data[page * 4096 + 10] == 2:  # a leaf, whose header stays
            data[page * 4096 + 16 : (page + 1) * 4096] = random.bytes(4080)
    path.write_bytes(data)
    first, second = (subprocess.run(argv(tmp_path, 0, 3000), capture_output=True, text=True) for _ in "12")
    assert first.returncode < 0
    assert (second.stdout.split(), path.name in second.stderr) == (["3000"], True)


def test_check_finds_garbage_that_only_a_writer_would_meet(tmp_path, one_commit):
    for start in range(3):
        session(tmp_path, 100 * start, 100)
    (path,) = data_files(tmp_path)
    data = bytearray(path.read_bytes())
    for header in (0, 4096):
        free_root = int.from_bytes(data[header + 80 : header + 88], "little")
        data[free_root * 4096 : (free_root + 1) * 4096] = b"\xa5" * 4096
    path.write_bytes(data)
    assert "is damaged" in run("cache", "check", tmp_path).stdout


def test_the_command_serves_counts_and_clears(tmp_path, digits):
    session(tmp_path, 0, 7)
    (tmp_path / "data.mdb").write_text("mine")
    tensor = {"name": "X", "datatype": "FP32", "shape": [450, 64], "data": digits.rows.tolist()}
    for _ in range(2):
        with command(f"m={digits.path}", "--cache", tmp_path, "--cache-size", "8GB") as server:
            client = Client(server.port)
            assert (
                client.ask(post({"inputs": [tensor]})).json["outputs"][0]["data"] == digits.predicted.tolist()
            )
            client.close()
    models = json.loads(run("cache", "stats", tmp_path, "--json").stdout)["models"]
    assert [(m["rows"], "digits.onnx" in m["model"], m["bytes"] > 48 * m["rows"]) for m in models] == [
        (450, True, True),
        (7, False, True),
    ]
    assert "450" in run("cache", "stats", tmp_path).stdout
    assert run("cache", "clear", tmp_path).returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["data.mdb", "rowcall-cache.lock"]
    assert run("cache", "stats", tmp_path / "absent").returncode == 2


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """Made by the first release. It must never be made again: later formats get fixtures of their own."""
    shutil.copytree(Path(__file__).parent / "format_1_folder", tmp_path, dirs_exist_ok=True)
    assert not upkeep.survey(tmp_path, thorough=True).problems
    assert ask_everything(tmp_path) == 0


EMPTIED = """
import os, sys
from pathlib import Path
from rowcall.cache.folder import Folder

folder, pattern, first = Path(sys.argv[1]), *sys.argv[2:]
cache = Folder(folder, 64 << 20, lambda: None)
records = [(b"key %04d" % n, bytes(200)) for n in range(1000)]
assert cache.put(records, []) == 0
for path in folder.glob(pattern):
    os.truncate(path, 0)
if first == "get":
    assert not list(cache.get([b"key 0500"]))
if first != "close":
    assert cache.put(records, []) == 0
    assert cache.fresh([b"key 0500"]) == {b"key 0500"}
cache.close()
"""


@pytest.mark.parametrize(
    ("pattern", "first"),
    [("*.mdb", "get"), ("*.mdb", "put"), ("*-lock", "get"), ("*", "put"), ("*", "close")],
)
def test_files_that_are_emptied_while_open_cost_only_their_rows(pattern, first, tmp_path):
    result = subprocess.run([sys.executable, "-c", EMPTIED, tmp_path, pattern, first], capture_output=True)
    assert (result.returncode, b"truncated" in result.stderr) == (0, first != "close"), result.stderr


def test_a_file_that_everyone_could_read_becomes_private(tmp_path):
    session(tmp_path, 0, 10)
    (file,) = data_files(tmp_path)
    file.chmod(0o644)
    assert (session(tmp_path, 0, 10), file.stat().st_mode & 0o777) == (0, 0o600)
