"""The Open Inference Protocol and GraphPipe, over a pool of HTTP connections."""

import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from ssl import SSLCertVerificationError
from urllib.parse import SplitResult, quote

from rowcall.backends.remote.client import PIN, Busy, Metadata, Settings, failure, signature_of
from rowcall.errors import ModelError, RowcallError, Unavailable
from rowcall.tensors import Tensors
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.oip import http_body


class _ConnectionPool:
    def __init__(self, url: SplitResult, api_key: str | None, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._idle: deque[HTTPConnection] = deque()
        self._owner = os.getpid()
        self.path = quote(url.path.rstrip("/"), safe="/%")

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def exchange(
        self,
        path: str,
        body: bytes | None = None,
        pin: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> tuple[HTTPResponse, bytes]:
        if self._owner != os.getpid():
            # After a fork, the child must not use its parent's sockets: it would read the parent's replies.
            # Closing them in the child leaves them open in the parent.
            self.close()
            self._owner = os.getpid()
        try:
            connection = self._idle.pop()
        except IndexError:
            kind = HTTPSConnection if self._url.scheme.endswith("s") else HTTPConnection
            connection = kind(self._url.netloc, timeout=self._timeout)
        headers = self._headers | (headers or {}) | ({PIN: pin} if pin else {})
        try:
            connection.request("GET" if body is None else "POST", path or "/", body, headers)
            response = connection.getresponse()
            data = response.read()
        except (OSError, HTTPException) as error:
            connection.close()
            self.close()  # the idle connections are probably broken too
            if isinstance(error, TimeoutError):  # the server may still be working, so do not retry
                raise Unavailable(f"no answer within {self._timeout:g} s") from None
            raise (Unavailable if isinstance(error, SSLCertVerificationError) else Busy)(str(error)) from None
        self._idle.append(connection)
        if response.status != 200:
            message = data[:500].decode(errors="replace").strip()
            with suppress(ValueError, KeyError, TypeError):
                message = str(json.loads(data)["error"])
            raise failure(response.status, message or f"status {response.status}")
        return response, data


@contextmanager
def _parsing_reply() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"its reply is not of the protocol: {error}") from None


class HttpLink(_ConnectionPool):
    def __init__(self, url: SplitResult, api_key: str | None, timeout: float) -> None:
        super().__init__(url, api_key, timeout)
        self.path = self.path.removesuffix("/infer")
        self._binary: bool | None = None

    def describe(self) -> Metadata:
        data = self.exchange(self.path)[1]
        with _parsing_reply():
            document = json.loads(data)
            tensors = (
                [(t["name"], t["datatype"], t["shape"]) for t in document.get(s) or ()]
                for s in ("inputs", "outputs")
            )
            return Metadata(signature_of(tensors), document.get("rowcall", {}))

    def settings(self) -> Settings:
        # The server may have no such route.
        with suppress(RowcallError, ValueError, AttributeError, KeyError, TypeError):
            config = json.loads(self.exchange(f"{self.path}/config")[1])
            optional = [each["name"] for each in config.get("input", ()) if each.get("optional")]
            return Settings(int(config.get("max_batch_size", 0)), optional)
        return Settings()

    def infer(self, inputs: Tensors, outputs: Sequence[str], pin: str | None) -> Tensors:
        if self._binary is None:
            data = self.exchange(self.path.rpartition("/v2/models/")[0] + "/v2")[1]
            self._binary = b'"binary_tensor_data"' in data
        text, blobs = http_body.encode_request(inputs, outputs, binary=self._binary)
        headers = {"Content-Type": "application/octet-stream" if blobs else "application/json"}
        if blobs:
            headers["Inference-Header-Content-Length"] = str(len(text))
        response, data = self.exchange(f"{self.path}/infer", b"".join([text, *blobs]), pin, headers)
        with _parsing_reply():
            json_size = response.getheader("Inference-Header-Content-Length")
            return http_body.decode_response(data, None if json_size is None else int(json_size))


class GraphPipeLink(_ConnectionPool):
    def describe(self) -> Metadata:
        data = self.exchange(self.path, graphpipe.METADATA_REQUEST)[1]
        with _parsing_reply():
            signature, description = graphpipe.decode_metadata(data)
            ours = description.startswith('{"rowcall"')
            return Metadata(signature, json.loads(description)["rowcall"] if ours else {})

    def settings(self) -> Settings:
        return Settings()

    def infer(self, inputs: Tensors, outputs: Sequence[str], pin: str | None) -> Tensors:
        data = self.exchange(self.path, graphpipe.encode_request(inputs, outputs), pin)[1]
        with _parsing_reply():
            arrays, errors = graphpipe.decode_response(data)
            if not errors:
                return dict(zip(outputs, arrays, strict=True))
        code, message = errors[0]
        raise failure(code if 400 <= code < 600 else 500, message)  # rowcall sends HTTP statuses as codes
