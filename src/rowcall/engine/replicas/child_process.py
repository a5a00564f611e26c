"""One worker process, from its parent's side."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from rowcall.engine.replicas.shared_memory import SharedMemory
from rowcall.engine.replicas.worker_error import WorkerDied, WorkerError

TICK = 0.05  # seconds between two checks of a process that has not answered yet

# A new interpreter: a fork would inherit other threads' locks, and multiprocessing reruns `__main__`.
_PROGRAM = (
    "import sys; channel, memory, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from rowcall.engine.replicas.worker_main import main; main(int(channel), int(memory))"
)
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

_children: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


class ChildProcess:
    """One thread at a time may `ask`, and one must `reap`. Any may `kill`.

    It leads a process group, so Ctrl-C is left to the parent, and what the model starts ends with it.
    """

    def __init__(self, threads: int) -> None:
        self.ended, self.killed = threading.Event(), False
        self._signalling, self._talking = threading.Lock(), threading.Lock()
        self._held = ExitStack()
        _children.add(self)
        with ExitStack() as held, ExitStack() as given:
            self._memory = SharedMemory()
            held.enter_context(self._memory.file)
            self._channel, channel = socket.socketpair()
            held.enter_context(self._channel).settimeout(TICK)
            given.enter_context(channel).setblocking(True)
            lifeline, own_end = os.pipe()
            held.callback(os.close, own_end)
            given.callback(os.close, lifeline)
            shared = channel.fileno(), self._memory.file.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *map(str, shared), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                env=dict.fromkeys(_THREAD_COUNTS, str(threads)) | dict(os.environ),
                pass_fds=(*shared, lifeline),
                start_new_session=True,
            )
            self.pid = self._process.pid
            # When the parent's end closes, for whatever reason, the kernel kills the whole group. That needs
            # no code to run in the worker, and unlike PR_SET_PDEATHSIG it is tied to no thread of the parent.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
            self._held = held.pop_all()

    def ask(self, message: object, check: Callable[[], None]) -> Any:
        """Its answer. `check` is called at each tick until then; if that raises, the process is killed."""
        with self._talking:
            if self.ended.is_set():
                raise WorkerDied("the worker process had ended")
            self._memory.put(message)
            try:
                answered = self._signal_and_wait(check)
            except BaseException:
                self.kill()
                raise
            if not answered:
                self.kill()
                raise WorkerDied("the worker process ended")
            answer = self._memory.take()
        if isinstance(answer, WorkerError):
            raise answer.error()
        return answer

    def begin_close(self) -> None:
        """Let it close its model and exit."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self.killed = True
        with self._signalling, suppress(ProcessLookupError):
            if self._process.returncode is None:  # after that, another process may have its id
                os.killpg(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        with suppress(ChildProcessError):  # the program ignores SIGCHLD
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def reap(self) -> None:
        """End it and what it started, and free what was shared."""
        self.kill()
        self.wait()
        with self._signalling:
            self._process.wait()
        self._channel.shutdown(socket.SHUT_RDWR)  # a fork of the worker may hold the other end
        with self._talking:
            self._held.close()
            self.ended.set()

    @property
    def was_signalled_to_end(self) -> bool:
        """Whether it was killed from outside, which may not be the model's fault."""
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    @property
    def exit_reason(self) -> str:
        status = self._process.returncode
        if status >= 0:
            return f"exited with status {status}"
        hint = ", perhaps for want of memory" if status == -signal.SIGKILL else ""
        return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"

    def _signal_and_wait(self, check: Callable[[], None]) -> bool:
        with suppress(ConnectionError):
            self._channel.send(b"?", socket.MSG_NOSIGNAL)
            while True:
                with suppress(TimeoutError):
                    return bool(self._channel.recv(1))
                check()
        return False


def _disown() -> None:
    """A fork of the parent must keep neither its workers nor their memory alive."""
    for child in _children:
        child._held.close()


os.register_at_fork(after_in_child=_disown)
