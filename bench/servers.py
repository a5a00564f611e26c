"""Starts and stops rowcall and its peers, each on 127.0.0.1, and speaks to them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from graphpipe import convert

from bench import WORK
from bench.workloads import session

PEERS = Path(__file__).parent / "peers"
DATATYPES = {"float32": "FP32", "int64": "INT64"}
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass
class Server:
    port: int
    pid: int
    encoding: str  # "binary", "json", "json with a timeout", "graphpipe" or "bare"
    grpc_port: int | None = None

    @property
    def path(self):
        return {"bare": "/inference", "graphpipe": "/"}.get(self.encoding, "/v2/models/model/infer")

    def request(self, row):
        """The headers and the body for one row."""
        blob = b"".join(array.tobytes() for array in row.values())
        if self.encoding == "bare":
            return {}, blob
        if self.encoding == "graphpipe":  # as its stock client writes it
            return {}, bytes(
                convert.serialize_infer_request(convert.InferReq(None, list(row.values()), None, None))
            )
        inputs = [{"name": n, "shape": a.shape, "datatype": DATATYPES[a.dtype.name]} for n, a in row.items()]
        for tensor, array in zip(inputs, row.values(), strict=True):
            if self.encoding.startswith("json"):
                tensor["data"] = array.ravel().tolist()
            else:
                tensor["parameters"] = {"binary_data_size": array.nbytes}
        if self.encoding.startswith("json"):
            more = {"id": uuid.uuid4().hex, "parameters": {"timeout": 1_000_000}}
            document = {"inputs": inputs} | (more if "timeout" in self.encoding else {})
            return {}, json.dumps(document, separators=(",", ":")).encode()
        text = json.dumps(
            {"inputs": inputs, "parameters": {"binary_data_output": True}}, separators=(",", ":")
        )
        return {"Inference-Header-Content-Length": str(len(text))}, text.encode() + blob

    def ask(self, row):
        headers, body = self.request(row)
        client = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            client.request("POST", self.path, body, headers)
            response = client.getresponse()
            data = response.read()
        finally:
            client.close()
        if response.status != 200:
            raise ConnectionError(f"{response.status}: {data[:200]}")
        if self.encoding == "graphpipe":
            return convert.deserialize_infer_response(data)[0][0].ravel()
        if self.encoding.startswith("json"):
            return np.array(json.loads(data)["outputs"][0]["data"], np.float32)
        return np.frombuffer(
            data[int(response.getheader("Inference-Header-Content-Length", 0)) :], np.float32
        )


def own_memory(pid):
    """The proportional set size of a process, in MiB."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def memory(pid):
    """The same, with its descendants'."""
    parents = {}
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(status.parent.name)] = int(status.read_text().rpartition(")")[2].split()[1])
    return own_memory(pid) + sum(memory(child) for child, parent in parents.items() if parent == pid)


def rowcall(model, workload, row, grpc=False, flags=()):
    port, grpc_port = free_port(), free_port() if grpc else None
    command = [sys.executable, "-m", "rowcall", "serve", f"model={model}", "--port", port, *flags]
    command += ["--grpc-port", grpc_port] * grpc
    return _running(command, {}, Server(port, 0, "binary", grpc_port), row)


def mosec(model, workload, row):
    python, port = (
        _environment("mosec", ["mosec==0.9.8", "onnxruntime", "numpy"]) / "bin/python",
        free_port(),
    )
    command = [
        python,
        PEERS / "mosec_server.py",
        "--address",
        "127.0.0.1",
        "--port",
        port,
        "--log-level",
        "error",
    ]
    return _running(command, _settings(model, row, *workload.mosec), Server(port, 0, "bare"), row)


def triton(model, workload, row, grpc=False):
    # The wheel is used for its server program alone, so its Python dependencies are left out.
    environment = _environment("triton", ["onnxruntime", "numpy<2"], ["--no-deps", "nvidia-pytriton==0.7.0"])
    packages = environment / f"lib/python{PYTHON}/site-packages"
    home, backend = packages / "pytriton/tritonserver", WORK / "triton-backends/python"
    if not (stub := backend / "triton_python_backend_stub").exists():
        shutil.copytree(home / "backends/python", backend, dirs_exist_ok=True)
        Path(shutil.copy(home / f"python_backend_stubs/{PYTHON}/{stub.name}", stub)).chmod(0o755)

    folder = WORK / "triton-models/model"
    (folder / "1").mkdir(parents=True, exist_ok=True)
    shutil.copy(PEERS / "triton_model.py", folder / "1/model.py")
    reference = session(model)
    tensors = {"input": row, "output": {reference.get_outputs()[0].name: reference.run(None, row)[0]}}
    batch, wait = workload.triton
    config = ['backend: "python"', f"max_batch_size: {batch}", "instance_group [{count: 2, kind: KIND_CPU}]"]
    config += [f"dynamic_batching {{max_queue_delay_microseconds: {wait * 1000}}}"] if batch > 1 else []
    for side, arrays in tensors.items():
        for name, a in arrays.items():
            kind = DATATYPES[a.dtype.name]
            config.append(f'{side} {{name: "{name}", data_type: TYPE_{kind}, dims: {[*a.shape[1:]]}}}')
    (folder / "config.pbtxt").write_text("\n".join(config))

    port, grpc_port = free_port(), free_port()
    command = [
        home / "bin/tritonserver",
        f"--model-repository={folder.parent}",
        f"--backend-directory={backend.parent}",
    ]
    command += [
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--http-thread-count=2",
        "--exit-timeout-secs=2",
    ]
    command += [
        f"--allow-grpc={grpc}".lower(),
        "--grpc-address=127.0.0.1",
        f"--grpc-port={grpc_port}",
        "--allow-metrics=false",
    ]
    variables = _settings(model, row, batch, wait) | {
        "PYTHONHOME": sys.base_prefix,
        "PEER_PACKAGES": str(packages),
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib:{packages / 'nvidia_pytriton.libs'}",
    }
    return _running(command, variables, Server(port, 0, "binary", grpc_port), row)


def _settings(model, row, batch, wait):
    inputs = [(name, array.dtype.name, array.shape[1:]) for name, array in row.items()]
    return {"SETTINGS": json.dumps({"model": str(model), "inputs": inputs, "batch": batch, "wait": wait})}


def _environment(name, *installs):
    folder = WORK / f"{name}-env"
    if not (folder / "complete").exists():
        print(f"  installing {name}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        constraints = WORK / "runtime.txt"  # every server runs the same ONNX Runtime
        constraints.write_text(f"onnxruntime=={sys.modules['onnxruntime'].__version__}")
        for packages in (["--upgrade", "pip"], *installs):  # an old one cannot resolve MLServer
            subprocess.run([folder / "bin/pip", "install", "-q", "-c", constraints, *packages], check=True)
        (folder / "complete").touch()
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command, variables, server, row):
    with open(WORK / "server.log", "w") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        server.pid, deadline = process.pid, time.monotonic() + 300
        while True:
            try:
                server.ask(row)
                break
            except OSError as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start: see {WORK / 'server.log'}") from error
                time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
