import os
import signal
from contextlib import closing

import tritonclient.grpc
import tritonclient.http

from rowcall.engine.replicas import hang_detector
from tests.processes import CRASH, HANG, Moody, children, is_running
from tests.serving import Client, Running, command, first_value, get, post, until


def ask(value):
    return post({"inputs": [{"name": "x", "datatype": "FP64", "shape": [1], "data": [value]}]})


def test_readiness_follows_the_worker_through_a_crash_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(hang_detector, "_MIN_SECONDS", 0.2)
    server = Running(Moody(tmp_path), grpc=True, processes=True, workers=1)
    http = tritonclient.http.InferenceServerClient(server.address)
    grpc = tritonclient.grpc.InferenceServerClient(server.grpc_address)
    client = server.connect()

    def readiness():
        assert http.is_server_live() and grpc.is_server_live()
        return {
            *(each.is_server_ready() for each in (http, grpc)),
            *(each.is_model_ready("m") for each in (http, grpc)),
            http.get_model_repository_index()[0]["state"] == "READY",
            b'rowcall_model_ready{model="m",version="1"} 1' in client.ask(get("/metrics")).body,
        }

    try:
        assert readiness() == {True}
        (tmp_path / "loading").touch()
        crashed = client.ask(ask(CRASH))
        assert crashed.status == 500 and "Segmentation fault" in crashed.json["error"]
        assert readiness() == {False}
        (waiting := server.connect()).send(ask(4))
        (tmp_path / "loading").unlink()
        assert first_value(waiting.read()) == 8 and readiness() == {True}

        waiting.send(ask(HANG))
        until(lambda: readiness() == {False})
        waiting.close()
        assert first_value(client.ask(ask(5))) == 10 and readiness() == {True}
    finally:
        http.close()
        grpc.close()
        server.stop()


def test_the_command_runs_a_file_in_processes_that_end_with_it(tmp_path):
    (file := tmp_path / "m.py").write_text("import os\nf = lambda x: x * os.getpid()\nf.example = [1.0]\n")
    with (
        command(f"{file}:f", "--processes", "--workers", 2) as server,
        closing(Client(server.port)) as client,
    ):
        workers = children(server.pid)
        assert len(workers) == 2 and first_value(client.ask(ask(1))) in workers
        os.kill(server.pid, signal.SIGKILL)
        until(lambda: not any(map(is_running, workers)))
