"""Other servers' models: with optional inputs, or with no declared signature."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import rowcall
from rowcall import Signature, TensorSpec

X, BIAS, Y = ({"name": name, "datatype": "FP32", "shape": [-1, 1]} for name in ("x", "bias", "y"))
METADATA = {"inputs": [X, BIAS], "outputs": [Y]}
CONFIG = {"max_batch_size": 2, "input": [{"name": "x"}, {"name": "bias", "optional": True}]}


def answer(inputs):
    return np.float32(inputs["x"]) + np.float32(inputs.get("bias", 100))


@pytest.fixture
def http_url():
    class Handler(BaseHTTPRequestHandler):
        def reply(self, document):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        def do_GET(self):
            self.reply(
                {"/v2/models/m": METADATA, "/v2/models/m/config": CONFIG}.get(self.path, {"inputs": []})
            )

        def do_POST(self):
            tensors = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            y = answer({tensor["name"]: tensor["data"] for tensor in tensors})
            self.reply({"outputs": [Y | {"shape": [len(y), 1], "data": y.tolist()}]})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v2/models/m"
        server.shutdown()


@pytest.fixture
def grpc_url():
    """It speaks with Triton's own messages."""

    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelMetadata(self, request, _):
            return service_pb2.ModelMetadataResponse(**METADATA if request.name == "m" else {})

        def ModelConfig(self, request, _):
            return service_pb2.ModelConfigResponse(config=CONFIG if request.name == "m" else {})

        def ModelInfer(self, request, _):
            pairs = zip(request.inputs, request.raw_input_contents, strict=True)
            y = answer({tensor.name: np.frombuffer(data, "f") for tensor, data in pairs})
            return service_pb2.ModelInferResponse(
                outputs=[Y | {"shape": [len(y), 1]}], raw_output_contents=[y.tobytes()]
            )

    server = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}/m"
    server.stop(None)


@pytest.fixture(params=["http_url", "grpc_url"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("cache", [None, rowcall.Cache()])
def test_an_optional_input_may_be_given_or_left_out(url, cache):
    requests = [{"x": [[n], [2], [3]]} | ({"bias": [[n % 3]] * 3} if n % 2 else {}) for n in range(12)]
    with rowcall.Engine(url, cache=cache) as engine:
        for inputs, future in [(inputs, engine.submit(inputs)) for inputs in requests * 2]:
            np.testing.assert_array_equal(future.result()["y"], answer(inputs), strict=True)
        assert engine.predict([[1]])["y"].tolist() == [[101]]
        assert engine.predict([{"x": 1}, {"x": 2}])["y"].tolist() == [[101], [102]]
        assert engine.predict([{"x": 1, "bias": 3}])["y"].tolist() == [[4]]
        with pytest.raises(rowcall.InvalidInput, match="expected the inputs 'x'"):
            engine.predict({"bias": [[1]]})


def test_a_signature_stands_in_for_one_that_the_server_does_not_declare(url):
    with pytest.raises(rowcall.ModelError, match="with `signature=`"):
        rowcall.load(url + "ute")
    signature = Signature(*([TensorSpec(name, "float32", (None, 1))] for name in "xy"))
    for address in (url + "ute", url):
        with rowcall.Engine(rowcall.load(address, signature=signature)) as engine:
            assert engine.predict([[1], [2]])["y"].tolist() == [[101], [102]]
