"""Triton's gRPC client in this process, and KServe's clients in theirs."""

import json
import queue
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import rowcall
from tests.doubles import WAIT, Scaler, rows
from tests.serving import first_value, post, row, until


def tensor(name, array, module=triton):
    result = module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    result.set_data_from_numpy(array)
    return result


def test_the_standard_calls(serve, digits):
    with triton.InferenceServerClient(serve(digits.path, grpc=True).grpc_address) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, True)
        assert [client.is_model_ready(*a) for a in (["m"], ["m", "1"], ["m", "2"], ["x"])] == [1, 1, 0, 0]
        assert client.get_server_metadata().name == "rowcall"
        (x,) = client.get_model_metadata("m").inputs
        assert (x.name, x.datatype, list(x.shape)) == ("X", "FP32", [-1, 64])
        for count in (450, 1, 1, 0):
            result = client.infer(
                "m", [tensor("X", digits.rows[:count])], request_id="7", compression_algorithm="gzip"
            )
            np.testing.assert_allclose(
                result.as_numpy("output_probability"), digits.probabilities[:count], atol=1e-5
            )
            assert result.get_response().id == "7"


def test_typed_contents(serve):
    values = {"BOOL": [True, False], "INT8": [-128, 1], "UINT16": [65535, 0], "INT64": [2**62 + 1, 0]}
    values |= {"UINT64": [2**64 - 1, 0], "FP32": [0.5, np.inf], "FP64": [0.1, 0], "BYTES": [b"\xff\0", b""]}
    fields = {"INT8": "int", "UINT16": "uint"}
    example = {kind: np.array(v, triton.triton_to_np_dtype(kind)) for kind, v in values.items()}
    server = serve(rowcall.load(lambda inputs: inputs, example=example), grpc=True)

    def request(**changes):
        inputs = [
            {"name": k, "datatype": k, "shape": [2], "contents": {f"{fields.get(k, k.lower())}_contents": v}}
            for k, v in (values | changes).items()
        ]
        return service_pb2.ModelInferRequest(model_name="m", inputs=inputs)

    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        result = triton.InferResult(infer(request()))
        assert {kind: result.as_numpy(kind).tolist() for kind in values} == values
        for changes, message in (
            ({"INT8": [128, 0]}, "'INT8': expected int8"),
            ({"FP32": [1]}, "expected 2 values"),
        ):
            with pytest.raises(grpc.RpcError, match=message):
                infer(request(**changes))
        with pytest.raises(grpc.RpcError, match="expected a protobuf message"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")


def test_a_stream_answers_in_order_and_outlives_a_bad_request(serve):
    answers = queue.Queue()
    with triton.InferenceServerClient(serve(Scaler(), grpc=True).grpc_address) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for value in (*range(100), -1, 5):
            client.async_stream_infer("m", [tensor("x", rows(value))], request_id=str(value))
        client.async_stream_infer("other", [tensor("x", rows(1))])
        client.stop_stream()
    *good, poisoned, last, unknown = (answers.get(timeout=WAIT) for _ in range(103))
    assert [(r.get_response().id, r.as_numpy("y")[0, 0]) for r in (*good, last)] == [
        (str(n), 2 * n) for n in (*range(100), 5)
    ]
    assert ("poisoned" in str(poisoned), "unknown model" in str(unknown)) == (True, True)


def test_deadlines_cancellation_and_batches_shared_with_http(serve):
    server = serve(model := Scaler(held=True), grpc=True, workers=1)
    running, waiting, answers = server.connect(), server.connect(), queue.Queue()
    running.send(post(row(1)))
    model.wait_until_entered()
    with triton.InferenceServerClient(server.grpc_address) as client:
        for limit in ({"client_timeout": 0.2}, {"timeout": 20_000}):
            with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
                client.infer("m", [tensor("x", rows(2))], **limit)
        until(lambda: not server.dispatcher.pool.waiting_rows)
        call = client.async_infer("m", [tensor("x", rows(3))], lambda result, error: None)
        until(lambda: server.dispatcher.pool.waiting_rows)
        call.cancel()
        until(lambda: not server.dispatcher.pool.waiting_rows)
        client.async_infer("m", [tensor("x", rows(4))], lambda result, error: answers.put(result))
        until(lambda: server.dispatcher.pool.waiting_rows)
        waiting.send(post(row(5)))
        until(lambda: server.dispatcher.pool.waiting_rows == 2)
        model.gate.set()
        assert (answers.get(timeout=WAIT).as_numpy("y")[0, 0], first_value(waiting.read())) == (8, 10)
    assert model.batches == [[1], [4, 5]]


@pytest.mark.parametrize("module", [triton, triton_http], ids=["grpc", "http"])
def test_the_extensions(serve, digits, module):
    server, as_json = serve(digits.path, grpc=True), {"as_json": True} if module is triton else {}
    with module.InferenceServerClient(server.grpc_address if module is triton else server.address) as client:
        wanted = [module.InferRequestedOutput("output_probability", class_count=2)]
        best = client.infer("m", [tensor("X", digits.rows[:3], module)], outputs=wanted).as_numpy(
            "output_probability"
        )
        order = np.argsort(-digits.probabilities[:3])[:, :2]
        fields = np.array([[text.split(b":") for text in texts] for texts in best], float)
        np.testing.assert_array_equal(fields[..., 1:], np.stack([order, order], axis=2))
        np.testing.assert_allclose(
            fields[..., 0], np.take_along_axis(digits.probabilities[:3], order, 1), atol=1e-5
        )
        with pytest.raises(InferenceServerException, match="input 'X': expected shape"):
            client.infer("m", [tensor("X", rows(1), module)])

        config = client.get_model_config("m", **as_json)
        (x,) = config.get("config", config)["input"]
        assert (x["data_type"], list(map(int, x["dims"]))) == ("TYPE_FP32", [64])
        (stats,) = client.get_inference_statistics("m", **as_json)["model_stats"]
        counts = [
            stats["inference_count"],
            *(stats["inference_stats"][k]["count"] for k in ("success", "fail")),
        ]
        assert list(map(int, counts)) == [3, 1, 1]
        index = client.get_model_repository_index(**as_json)
        assert (index["models"] if as_json else index)[0]["state"] == "READY"
        with pytest.raises(InferenceServerException, match="--allow-load"):
            client.unload_model("m")


def test_compressed_requests_and_the_cap_on_what_they_expand_to(serve):
    server = serve(Scaler(), grpc=True, limits={"max_body": 100_000})
    for module, address, option in (
        (triton_http, server.address, "request_compression_algorithm"),
        (triton, server.grpc_address, "compression_algorithm"),
    ):
        with module.InferenceServerClient(address) as client:
            for algorithm in ("gzip", "deflate"):
                result = client.infer(
                    "m", [tensor("x", rows(3, width=20_000), module)], **{option: algorithm}
                )
                assert (result.as_numpy("y") == 6).all()
                with pytest.raises(InferenceServerException, match=r"413|RESOURCE_EXHAUSTED"):
                    client.infer("m", [tensor("x", rows(3, width=2_000_000), module)], **{option: algorithm})
    assert "gzip" in server.connect().ask(post(row(1), "Content-Encoding: gzip")).json["error"]


@pytest.mark.slow
def test_kserves_clients(serve, digits):
    python = Path(__file__).parents[2] / ".venv/kserve/bin/python"
    code = """
import asyncio, json, sys
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(url, address, rows):
    rest, channel = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(address)
    results = [await rest.is_server_ready(url), await rest.is_model_ready(url, "m")]
    results.append(await channel.is_model_ready("m"))
    for binary in (True, False):
        for infer in (lambda r: rest.infer(url, r, model_name="m"), channel.infer):
            tensor = InferInput("X", list(rows.shape), "FP32")
            tensor.set_data_from_numpy(rows, binary_data=binary)
            results.append((await infer(InferRequest("m", [tensor]))).outputs[0].as_numpy().tolist())
    first = InferenceRESTClient(RESTConfig(protocol="v1"))
    reply = await first.infer(url, {"instances": rows.tolist()}, model_name="m")
    results.append([each["output_label"] for each in reply["predictions"]])
    print(json.dumps(results))

asyncio.run(main(*sys.argv[1:3], np.float32(json.loads(sys.argv[3]))))
"""
    server = serve(digits.path, grpc=True)
    arguments = [f"http://{server.address}", server.grpc_address, json.dumps(digits.rows[:3].tolist())]
    result = subprocess.run([python, "-c", code, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [True] * 3 + [digits.predicted[:3].tolist()] * 5


def test_stopping_answers_a_streams_work_and_ends_it(serve):
    server, answers = serve(model := Scaler(held=True), grpc=True), queue.Queue()
    with triton.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer("m", [tensor("x", rows(4))])
        model.wait_until_entered()
        server.stop()
        assert answers.get(timeout=WAIT).as_numpy("y")[0, 0] == 8
        assert "the server is stopping" in str(answers.get(timeout=WAIT))
