"""What an endpoint needs from a transport and from its codec."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from rowcall.server.access_log import Entry
from rowcall.tensors import Tensors
from rowcall.wire.codec import DecodedRequest, ModelInfo, Reply
from rowcall.wire.template import Match, TemplateCache

Steps = Generator[None, None, None]


class InferenceCodec(Protocol):
    """One protocol's inference request and reply. A codec does not change.

    `body` is what the transport received: bytes, or a message that had to be parsed to find the model.
    `json_size` is HTTP's Inference-Header-Content-Length.
    """

    explains: bool

    def match(
        self, body: Any, json_size: int | None, model: ModelInfo, templates: TemplateCache
    ) -> Match | None:
        """The fast path. None for a request that is unusual or wrong: only `decode` reports errors."""

    def slow_size(self, body: Any, json_size: int | None) -> int:
        """The size of a body that is too slow to decode on an event loop, and 0 for any other."""

    def decode(self, body: Any, json_size: int | None, model: ModelInfo) -> DecodedRequest: ...

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply: ...


class Pending(Protocol):
    """What the engine holds for a call."""

    def fail(self, error: BaseException) -> None:
        """The transport calls this if the client leaves, or its time is up."""


class Call(Protocol):
    """One inference request, as HTTP or gRPC received it. Only its first reply or failure is sent."""

    codec: InferenceCodec
    json_size: int | None
    timeout: float | None
    fingerprint: str | None  # if set, only the model with this fingerprint may answer
    request_id: str  # its X-Request-Id, or empty
    entry: Entry | None  # for the access log and the traces
    #: A canary sets it. It gets the call, the error if one is known, and the `body` if that was kept.
    on_failure: Callable[..., None] | None
    #: The router sets it. It gives the version that answers if the chosen one does not load.
    reroute: Callable[[], Any] | None
    data: bytes | None  # None until the call has ended

    # The endpoint sets these.
    request: Pending | None
    steps: Any  # the `Steps` that are left, while the call waits

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None: ...

    def fail(self, error: BaseException) -> None: ...
