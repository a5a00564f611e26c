"""A `rowcall serve` under soak: its model's versions, what happened to it, and what it holds."""

import os
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.serving import command
from tests.soak import capture
from tests.soak.protocols import PATIENCE, Refused
from tests.soak.rollout import Rollout
from tests.soak.versions import Versions

MAX_QUEUE, MAX_BODY, IDLE_TIMEOUT, CACHE_SIZE = 8192, 1 << 20, 20, 1 << 20
HOLDINGS = ("threads", "descriptors", "MiB")


class Server:
    cast = None  # its actors, if they are not the usual ones

    def __init__(self, process, versions, rollout):
        self.process, self.versions, self.rollout = process, versions, rollout
        self.port, self.grpc_address = process.port, process.grpc_address
        self.counts = Counter()
        self.floods = 0  # odd while the server is overloaded on purpose
        self._counting, self._workers = threading.Lock(), len(self.children())

    def count(self, event, times=1):
        with self._counting:
            self.counts[event] += times

    def now(self):
        """To be taken before a request is sent, and given to `judge`."""
        return self.versions.settled, self.floods

    def excuses(self, sent, refusal):
        """Whether it is a 503, and some flood was under way in the request's time."""
        return refusal.status == 503 and (sent[1] != self.floods or sent[1] % 2 == 1)

    def judge(self, sent, inputs, client):
        """Receive the answer to a good request. Returns its version, or None if a flood excuses a refusal."""
        try:
            outputs = client.receive()
        except Refused as refusal:
            if not self.excuses(sent, refusal):
                raise
            self.count("refused in a flood")
            return None
        self.count("answers checked")
        return self.versions.check(self.versions.history[sent[0] :], inputs, outputs)

    def children(self):
        found = []
        for task in Path(f"/proc/{self.process.pid}/task").iterdir():
            with suppress(OSError):  # a thread that has ended
                found += map(int, (task / "children").read_text().split())
        return found

    def holdings(self):
        """Of the server and its workers together, once each killed one is replaced and each retired one gone.

        Mapped files, such as the cache's, are not their memory.
        """
        deadline = time.monotonic() + PATIENCE
        while True:
            with suppress(OSError, KeyError):  # one has just ended
                own, *workers = map(_holdings, (self.process.pid, *self.children()))
                if len(workers) == self._workers and not any(worker["busy"] for worker in workers):
                    return {what: sum(each[what] for each in (own, *workers)) for what in HOLDINGS}
            assert time.monotonic() < deadline, f"expected {self._workers} idle workers: {self.children()}"
            time.sleep(0.1)


def _holdings(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {
        "busy": status["State"].split()[0] != "S",
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "MiB": sum(int(status[kind].split()[0]) for kind in ("RssAnon", "RssShmem")) >> 10,
    }


@contextmanager
def started(folder, cache, *options):
    folder.mkdir()
    versions, log = Versions(folder / "m.onnx"), folder / "server.log"
    # Only "m" is cached. A version that gets no requests would keep the cache's evicted files open.
    rollout = Rollout(folder, f'[models.m]\ncache = "{cache}"\ncache_size = {CACHE_SIZE}')
    options += ("--config", rollout.config, "--access-log", "--capture", folder / "capture")
    options += ("--capture-share", capture.SHARE, "--capture-size", capture.SIZE)
    options += ("--grpc-port", 0, "--watch", "--allow-load", "--workers", 2, "--max-queue", MAX_QUEUE)
    options += ("--max-body", MAX_BODY, "--idle-timeout", IDLE_TIMEOUT)
    with running(log, versions.path, *options) as process:
        yield Server(process, versions, rollout)


@contextmanager
def running(log, *arguments):
    with log.open("w") as errors, command(*arguments, stderr=errors) as process:
        try:
            yield process
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert "Traceback" not in log.read_text(), log.read_text()
