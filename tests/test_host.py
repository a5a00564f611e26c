import math
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rowcall import host


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}, 2),
        (
            "4:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            0.5,
        ),
        ("4:cpuacct,cpu:/", {"cpu,cpuacct/cpu.cfs_quota_us": "3", "cpu,cpuacct/cpu.cfs_period_us": "1"}, 3),
        ("4:cpu,cpuacct:/", {"cpuacct,cpu/cpu.cfs_quota_us": "3", "cpuacct,cpu/cpu.cfs_period_us": "1"}, 3),
        ("4:cpu,cpuacct:/x", {"cpu/x/cpu.cfs_quota_us": "3", "cpu/x/cpu.cfs_period_us": "1"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, groups, files, quota):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.cpu_quota(tmp_path) == quota


@pytest.mark.skipif(sys.platform != "linux", reason="affinity is Linux's")
def test_workers_follow_the_affinity(digits):
    code = (
        "import os, sys, rowcall; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "print(len(rowcall.Engine(sys.argv[1]).replicas))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, digits.path]) == b"1\n"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heaps are glibc's")
def test_threads_share_one_heap_for_each_cpu(monkeypatch):
    code = (
        "import ctypes, os, threading; from rowcall import host;"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); host.bound_heaps();"
        "done = threading.Event(); [threading.Thread(target=done.wait).start() for _ in range(6)];"
        "ctypes.CDLL(None).malloc_stats(); done.set()"
    )

    def heaps():
        return subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT).count(b"Arena")

    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert heaps() == 1
    monkeypatch.setenv("MALLOC_ARENA_MAX", "3")
    assert heaps() == 3


@pytest.mark.skipif(sys.platform != "linux" or host.usable_cpus() < 2, reason="it needs two CPUs of Linux")
def test_a_thread_moves_off_a_cpu_that_computes_and_is_not_pinned(monkeypatch):
    allowed, asked = os.sched_getaffinity(0), []
    monkeypatch.setattr(host, "_current_cpu", lambda: min(allowed))
    monkeypatch.setattr(host, "_computing", {})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: asked.append(cpus))
    with host.on_a_free_cpu():
        assert not asked
        with ThreadPoolExecutor(1) as other:
            other.submit(host.on_a_free_cpu()(lambda: None)).result()
    assert asked == [allowed - {min(allowed)}, allowed]
    assert not host._computing
