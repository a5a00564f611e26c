"""Stock clients on several stacks: health, reflection, large messages, many streams and pings."""

import asyncio
import json
import re
import subprocess
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2, service_pb2_grpc

from rowcall.server.grpc.http2 import MAX_STREAMS
from rowcall.wire.oip.grpc_messages import SERVICE
from tests.doubles import WAIT, Scaler, rows
from tests.programs import need
from tests.server.test_perf_analyzer import PROGRAM as PERF_ANALYZER

GRPCURL = Path(__file__).parents[2] / ".venv/grpcurl/bin/grpcurl"
Health = health_pb2.HealthCheckResponse
SERVICES = ["grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection", SERVICE]


def request(x, typed=False, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    if typed:
        tensor["contents"] = {"fp32_contents": x.ravel().tolist()}
    raw = [] if typed else [x.tobytes()]
    return service_pb2.ModelInferRequest(model_name="m", inputs=[tensor], raw_input_contents=raw, **fields)


def doubled(response):
    return np.frombuffer(response.raw_output_contents[0], "f4").reshape(response.outputs[0].shape)


@pytest.fixture
def tls(tmp_path):
    need("openssl")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    run(*openssl.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    return {"certificate": certificate, "private_key": key}


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_health_follows_the_models_and_the_stop(serve, digits):
    server = serve([f"m={digits.path}"], grpc=True, access={"api_key": "k"}, limits={"timeout": 0.2})
    with grpc.insecure_channel(server.grpc_address) as channel:
        health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        assert [health.Check(ask(service=s), WAIT).status for s in ("", SERVICE)] == [Health.SERVING] * 2
        assert health.Check.future(ask(service="other"), WAIT).code() == grpc.StatusCode.NOT_FOUND
        assert next(health.Watch(ask(service="other"), WAIT)).status == Health.SERVICE_UNKNOWN
        watch = health.Watch(ask(), 3 * WAIT)
        assert next(watch).status == Health.SERVING
        server.repository.unload("m")
        assert next(watch).status == health.Check(ask(), WAIT).status == Health.NOT_SERVING
        server.repository.load("m")
        assert next(watch).status == Health.SERVING
        server.stop()
        assert next(watch).status == Health.NOT_SERVING
        with pytest.raises(grpc.RpcError, match="the server is stopping"):
            next(watch)


def test_reflection_v1alpha(serve):
    with grpc.insecure_channel(serve(Scaler(), grpc=True).grpc_address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert sorted(database.get_services()) == SERVICES
        pool = DescriptorPool(database)
        assert pool.FindServiceByName(SERVICE).methods_by_name["ModelStreamInfer"].client_streaming
        assert database.FindFileByName("health.proto").package == "grpc.health.v1"
        assert not database.FindAllExtensionNumbers("inference.ModelInferRequest")
        with pytest.raises(KeyError):
            database.FindFileContainingSymbol("no.Such")


def test_large_messages_both_ways(serve):
    x = np.random.default_rng(0).random((3, 1 << 20), "f4")
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(serve(Scaler(), grpc=True).grpc_address, options) as channel:
        stub, part = service_pb2_grpc.GRPCInferenceServiceStub(channel), x[:, :50_000]
        calls = [
            (x, stub.ModelInfer.future(request(x))),
            (part, stub.ModelInfer.future(request(part, typed=True))),
            (part, stub.ModelInfer.future(request(part), compression=grpc.Compression.Gzip)),
        ]
        sent = [part, rows(1), x, rows(2)]
        streamed = stub.ModelStreamInfer(request(each, id=str(n)) for n, each in enumerate(sent))
        for n, (each, reply) in enumerate(zip(sent, streamed, strict=True)):
            assert reply.infer_response.id == str(n)
            assert np.array_equal(doubled(reply.infer_response), 2 * each)
        assert [np.array_equal(doubled(call.result()), 2 * each) for each, call in calls] == [True] * 3


def test_asyncio_with_more_calls_than_a_connection_takes_at_once(serve):
    values = range(MAX_STREAMS + 200)

    async def main(address):
        async with grpc.aio.insecure_channel(address) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            stream = stub.ModelStreamInfer()
            await stream.write(request(rows(-2)))
            replies = await asyncio.gather(*(stub.ModelInfer(request(rows(n))) for n in values))
            await stream.done_writing()
            return [(await stream.read()).infer_response, *replies], await stream.code()

    replies, code = asyncio.run(main(serve(Scaler(), grpc=True).grpc_address))
    assert ([doubled(r)[0, 0] for r in replies], code) == ([-4, *(2 * n for n in values)], grpc.StatusCode.OK)


@pytest.mark.slow
def test_pings_in_both_directions_keep_a_long_call_alive(serve):
    server = serve(model := Scaler(held=True), grpc=True, limits={"idle_timeout": 1.5})
    pinging = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with (
        grpc.insecure_channel(server.grpc_address, pinging) as a,
        grpc.insecure_channel(server.grpc_address) as b,
    ):
        calls = [
            service_pb2_grpc.GRPCInferenceServiceStub(c).ModelInfer.future(request(rows(4))) for c in (a, b)
        ]
        server.accepted(2)
        time.sleep(4)
        model.gate.set()
        assert [doubled(call.result(WAIT))[0, 0] for call in calls] == [8, 8]


@pytest.mark.parametrize("secure", [False, True])
def test_a_large_reply_outlasts_the_stop(serve, tls, secure):
    server = serve(Scaler(held=True), grpc=True, access=tls if secure else None)
    x, options = (
        np.random.default_rng(0).random((1, 1 << 20), "f4"),
        [("grpc.max_receive_message_length", -1)],
    )
    trusted = grpc.ssl_channel_credentials(tls["certificate"].read_bytes())
    address = server.grpc_address
    with (
        grpc.secure_channel(address, trusted, options)
        if secure
        else grpc.insecure_channel(address, options) as channel
    ):
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        call = infer.future(request(x))
        server.accepted(1)
        server.stop()
        assert np.array_equal(doubled(call.result(WAIT)), 2 * x)
        assert infer.future(request(rows(1))).code() == grpc.StatusCode.UNAVAILABLE


def test_grpcurl_needs_no_proto_file_under_tls_and_a_key(serve, tls):
    grpcurl = [need(GRPCURL), "-cacert", tls["certificate"], "-H", "authorization: Bearer k"]
    address = serve(Scaler(), grpc=True, access={"api_key": "k", **tls}).grpc_address
    assert run(*grpcurl, address, "list").split() == SERVICES
    assert "returns ( .inference.ModelInferResponse )" in run(
        *grpcurl, address, "describe", f"{SERVICE}.ModelInfer"
    )
    assert json.loads(run(*grpcurl, address, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [1]}}
    body = json.dumps({"model_name": "m", "inputs": [tensor]})
    for method in ("ModelInfer", "ModelStreamInfer"):
        assert '"AAAAQA=="' in run(*grpcurl, "-d", body, address, f"{SERVICE}/{method}")  # 2.0


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["--async", "--streaming"])
def test_perf_analyzer_with_calls_that_overlap(serve, digits, mode):
    command = [need(PERF_ANALYZER), "-m", "m", "-i", "grpc", mode, "--concurrency-range", "8"]
    command += ["--measurement-mode", "count_windows", "--measurement-request-count", "20", "-s", "999"]
    server = serve(digits.path, grpc=True)
    assert float(re.search(r"Throughput: ([\d.]+)", run(*command, "-u", server.grpc_address))[1]) > 0
    assert not any(
        server.repository.defaults["m"].stats.errors[cause] for cause in ("invalid_input", "model")
    )
