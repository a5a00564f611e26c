"""Real servers on 127.0.0.1, and a client that writes whatever bytes it is given."""

import asyncio
import json
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.client import HTTPResponse
from types import SimpleNamespace

import rowcall
from rowcall.models.config import ModelConfig
from rowcall.models.row_axis import RowAxis
from rowcall.models.verdict import UNDECIDED
from rowcall.server import app
from rowcall.server.access import Access
from rowcall.server.limits import Limits
from rowcall.server.repository.catalog import Catalog
from rowcall.server.repository.repository import Repository
from tests.doubles import WAIT


def model_info(shape, dtype="float32"):
    """What a codec knows about a model "m", which takes and gives one tensor "x"."""
    specs = [rowcall.TensorSpec("x", dtype, shape)]
    return info_of(rowcall.Signature(specs, specs))


def info_of(signature, **traits):
    info = SimpleNamespace(name="m", version="1", signature=signature, classes=None, method=lambda _: info)
    info.choices, info.row_axis = {"default": signature}, RowAxis(signature, UNDECIDED)
    info.traits, info.keep = rowcall.Traits(**traits), ()
    return info


class Running:
    """Serves `model` as "m"."""

    def __init__(self, model, limits=None, access=None, grpc=False, watch=False, server=None, **options):
        """`model` may also be a list of the command's arguments."""
        self.model = model
        arguments = model if isinstance(model, list) else ["m=m"]
        own = {name: options.pop(name, None) for name in ("max_loaded", "decisions")}
        strict = options.pop("strict_readiness", False)
        self.repository = Repository(Catalog(list(map(str, arguments))), ModelConfig(**options), **own)
        if arguments is not model:
            self.repository.loader._open = lambda _: rowcall.load(model)
        self.repository.start(watch=watch, strict_readiness=strict)
        self._loop, self._stop, self._clients, ports = app.new_loop(), asyncio.Event(), [], queue.Queue()
        self.faults = []
        self._loop.set_exception_handler(lambda _, context: self.faults.append(context))
        config = app.ServerConfig(
            grpc_port=0 if grpc else None,
            limits=Limits(**limits or {}),
            access=Access(**access or {}),
            **server or {},
        )
        self.access, self.capture = config.access, config.capture
        main = app.serve(self.repository, config, lambda *both: ports.put(both), self._stop)
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[main])
        self._thread.start()
        self.port, self.grpc_port = ports.get(timeout=WAIT)
        self.address, self.grpc_address = f"127.0.0.1:{self.port}", f"127.0.0.1:{self.grpc_port}"
        self.urls = {
            "http": f"http://{self.address}/v2/models/m",
            "grpc": f"grpc://{self.grpc_address}/m",
            "graphpipe": f"graphpipe://{self.address}/graphpipe/m",
        }

    @property
    def dispatcher(self):
        return self.repository.defaults["m"].endpoint.engine._dispatcher

    def connect(self):
        self._clients.append(Client(self.port))
        return self._clients[-1]

    def accepted(self, requests):
        until(lambda: self.dispatcher.counters.snapshot().requests >= requests)

    def stop(self):
        if self._loop.is_closed():
            return
        if hasattr(self.model, "gate"):
            self.model.gate.set()
        for client in self._clients:
            client.close()
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        if self.capture:
            self.capture.close()
        self.repository.close()
        self._loop.close()
        assert not self.faults


class Client:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), WAIT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def read(self, method="POST"):
        # The standard parser, on a file that it may not close.
        stream = SimpleNamespace(read=self.file.read, readline=self.file.readline, close=str, flush=str)
        response = HTTPResponse(SimpleNamespace(makefile=lambda _: stream), method=method)
        response.begin()
        response.body = response.read()
        if response.body and response.getheader("Content-Type") == "application/json":
            response.json = json.loads(response.body)
        return response

    def ask(self, data):
        self.send(data)
        return self.read()

    def is_closed(self):
        try:
            return self.file.read(1) == b""
        except ConnectionResetError:
            return True

    def close(self):
        self.file.close()
        self.socket.close()


def post(body, *headers, path="/v2/models/m/infer"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def get(path, *headers, method="GET"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", *headers, "", ""]).encode()


def row(value, width=2, **more):
    return {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, width], "data": [value] * width}],
        **more,
    }


def first_value(response):
    return response.json["outputs"][0]["data"][0]


def until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def command(*arguments, models=1, **options):
    """`rowcall serve` in a process of its own, with what it printed at its start."""
    argv = [sys.executable, "-m", "rowcall", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.banner, process.curls = [], []
            for line in process.stdout:
                process.banner.append(line)
                process.curls += [line] if "curl " in line else []
                if len(process.curls) == models:
                    break
            process.port = int(process.banner[0].rpartition(":")[2])
            process.grpc_address = next(
                (line.split()[2] for line in process.banner if "gRPC on" in line), None
            )
            yield process
        finally:
            process.terminate()
