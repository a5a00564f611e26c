"""What an endpoint needs from a transport and from its codec."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import msgspec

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


class Call(msgspec.Struct, kw_only=True, eq=False):
    """One inference request, as HTTP or gRPC received it. Only its first reply or failure is sent.

    It is a struct since one is made for every request, and few of these fields are ever set.
    """

    codec: InferenceCodec
    json_size: int | None = None  # the length of the JSON that binary tensors follow
    timeout: float | None = None
    fingerprint: str | None = None  # if set, only the model with this fingerprint may answer
    request_id: str = ""  # its X-Request-Id
    entry: Entry | None = None  # for the access log and the traces
    #: A canary sets it. It gets the call, the error if one is known, and the `body` if that was kept.
    on_failure: Callable[..., None] | None = None
    #: The router sets it. It gives the version that answers if the chosen one does not load.
    reroute: Callable[[], Any] | None = None
    data: bytes | None = None  # None until the call has ended

    # The endpoint sets these.
    request: Pending | None = None
    steps: Any = None  # the `Steps` that are left, while the call waits

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError
