"""One client for each protocol, on the stock clients' codecs. An error comes back as its HTTP status.

An answer is its outputs, and as "version" the one that its reply names.
"""

import gzip
import queue
from contextlib import closing
from functools import partial

import tritonclient.grpc
import tritonclient.http
from graphpipe import convert
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.serving import Client, post

PATIENCE = 60  # seconds without an answer that count as a hang
OUTPUTS = ["y", "stamp"]
_STATUSES = {"INVALID_ARGUMENT": 400, "NOT_FOUND": 404, "UNAVAILABLE": 503}


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


def connect(server):
    client = Client(server.port)
    client.socket.settimeout(PATIENCE)
    return closing(client)


def _tensors(package, inputs, **encoding):
    tensors = [package.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)) for n, a in inputs.items()]
    for tensor, array in zip(tensors, inputs.values(), strict=True):
        tensor.set_data_from_numpy(array, **encoding)
    return tensors


def _open_inference(inputs, model, binary, zipped=False):
    wanted = [tritonclient.http.InferRequestedOutput(name, binary) for name in OUTPUTS]
    tensors = _tensors(tritonclient.http, inputs, binary_data=binary)
    body, size = tritonclient.http.InferenceServerClient.generate_request_body(tensors, wanted)
    headers = [f"Inference-Header-Content-Length: {size}"] if size else []
    if zipped:
        body, headers = gzip.compress(body, 1), [*headers, "Content-Encoding: gzip"]
    return post(body, *headers, path=f"/v2/models/{model}/infer")


def _read_open_inference(client):
    response = client.read()
    if response.status != 200:
        raise Refused(response.status, response.json["error"])
    size = response.getheader("Inference-Header-Content-Length")
    result = tritonclient.http.InferResult.from_response_body(response.body, header_length=size and int(size))
    return {name: result.as_numpy(name) for name in OUTPUTS} | {
        "version": result.get_response()["model_version"]
    }


def _graphpipe(inputs, model):
    request = convert.InferReq(None, list(inputs.values()), list(inputs), OUTPUTS)
    return post(bytes(convert.serialize_infer_request(request)), path=f"/graphpipe/{model}")


def _read_graphpipe(client):
    response = client.read()
    if response.status != 200:
        raise Refused(response.status, response.body)
    arrays, errors = convert.deserialize_infer_response(response.body)
    if errors:
        raise Refused(errors[0]["code"], errors[0]["message"])
    return dict(zip(OUTPUTS, arrays, strict=True), version=response.getheader("Rowcall-Version"))


# How to write a request, and how to read its reply.
OVER_HTTP = {
    "json": (partial(_open_inference, binary=False), _read_open_inference),
    "binary": (partial(_open_inference, binary=True), _read_open_inference),
    "gzip": (partial(_open_inference, binary=True, zipped=True), _read_open_inference),
    "graphpipe": (_graphpipe, _read_graphpipe),
}


class Http:
    """Like the other two: any number of requests may be sent, and their answers are received in order."""

    def __init__(self, server, form, model, version):
        self.client, (encode, self._read) = connect(server).thing, OVER_HTTP[form]
        self.encode = partial(encode, model=f"{model}/versions/{version}" if version else model)
        self.close = self.client.close

    def send(self, inputs):
        self.client.send(self.encode(inputs))

    def receive(self):
        return self._read(self.client)


class Grpc:
    def __init__(self, server, model, version):
        self._model = {"model_name": model, "model_version": version}
        self.client, self._calls = tritonclient.grpc.InferenceServerClient(server.grpc_address), []
        self.close = self.client.close

    def send(self, inputs):
        self._calls.append(ended := queue.Queue())
        tensors = _tensors(tritonclient.grpc, inputs)
        return self.client.async_infer(
            inputs=tensors, callback=lambda result, error: ended.put((result, error)), **self._model
        )

    def receive(self):
        return _unpacked(*self._calls.pop(0).get(timeout=PATIENCE))


class GrpcStream:
    def __init__(self, server, model, version):
        self._model = {"model_name": model, "model_version": version}
        self.client, self._ended = tritonclient.grpc.InferenceServerClient(server.grpc_address), queue.Queue()
        self.client.start_stream(lambda result, error: self._ended.put((result, error)))

    def send(self, inputs):
        self.client.async_stream_infer(inputs=_tensors(tritonclient.grpc, inputs), **self._model)

    def receive(self):
        return _unpacked(*self._ended.get(timeout=PATIENCE))

    def close(self):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()


def _unpacked(result, error: InferenceServerException | None):
    if error is None:
        return {name: result.as_numpy(name) for name in OUTPUTS} | {
            "version": result.get_response().model_version
        }
    if error.status() is None:  # within a stream, an error is only its text
        text = error.message()
        raise Refused(503 if "queue" in text else 400 if "input" in text else 500, error)
    raise Refused(_STATUSES.get(error.status().removeprefix("StatusCode."), 500), error)


def client_for(server, form, model="m", version=""):
    if form in OVER_HTTP:
        return closing(Http(server, form, model, version))
    return closing({"grpc": Grpc, "stream": GrpcStream}[form](server, model, version))


FORMS = [*OVER_HTTP, "grpc", "stream"]
