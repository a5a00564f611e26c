"""What the machine gives this process."""

import ctypes
import gc
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_M_ARENA_MAX = -8  # from malloc.h
# A `PyDLL` keeps the GIL, which would take longer to get back than the call does.
_current_cpu = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None
_computing: dict[int, int] = {}  # each thread's CPU
_after_fork: weakref.WeakKeyDictionary[object, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def usable_cpus() -> int:
    """The CPUs that this process may keep busy: its affinity, capped by its cgroup's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())))


@contextmanager
def on_a_free_cpu() -> Iterator[None]:
    """Around a short computation. It moves this thread off a CPU on which another one computes.

    Linux may wake two workers on one CPU, and takes milliseconds to move one to a CPU that is idle. The
    thread is not pinned, so the kernel may still move it.
    """
    thread = threading.get_ident()
    if _current_cpu:
        if _current_cpu() in (taken := {*_computing.values()}):
            with suppress(OSError):  # a sandbox may forbid it
                if free := (allowed := os.sched_getaffinity(0)) - taken:
                    os.sched_setaffinity(0, free)
                    os.sched_setaffinity(0, allowed)
        _computing[thread] = _current_cpu()
    try:
        yield
    finally:
        _computing.pop(thread, None)


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota on this process's cgroup and its ancestors, for cgroups v1 and v2."""
    quotas = [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group at the mount's root, whatever path is listed.
        group = Path(path.lstrip("/"))
        # A v1 mount is named for its controllers, in any order: "cpu,cpuacct" or "cpuacct,cpu".
        top = root / "sys/fs/cgroup"
        mounts = [m for m in top.glob("*cpu*") if "cpu" in m.name.split(",")] if controllers else [top]
        for folder in (mount / part for mount in mounts for part in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = " ".join(_read(folder / name) for name in files).split()
            if len(fields) == 2 and fields[0].isdigit():
                quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas)


def release_memory() -> None:
    """Hand freed pages back. glibc otherwise keeps what loading a model used, which is twice its size."""
    _call_glibc("malloc_trim", 0)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Around a short piece of work that makes many objects, and little garbage in cycles."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def bound_heaps() -> None:
    """For a process that is ours, before it starts threads: one heap for each CPU.

    glibc makes up to eight for each, and cannot be made to shrink most of them. Every version of a model
    has new threads, so swaps would leave a version's freed memory in one heap after another.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        _call_glibc("mallopt", _M_ARENA_MAX, usable_cpus())


def call_after_fork(method: Any) -> None:
    """Call a bound method in each forked child, for as long as its object lives. An object has one such.

    A lock that another thread held at the fork would never be released there, and must be made anew.
    """
    _after_fork[method.__self__] = method.__func__


def _in_child() -> None:
    for owner, function in list(_after_fork.items()):
        function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
