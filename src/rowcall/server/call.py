"""What an endpoint needs from a transport."""

from collections.abc import Generator, Sequence
from typing import Any, Protocol

from rowcall.engine.serving_engine import Request
from rowcall.wire.codec import InferenceCodec

Steps = Generator[None, None, None]


class Call(Protocol):
    """One inference request, as HTTP or gRPC received it. Only its first reply or failure is sent."""

    codec: InferenceCodec
    json_size: int | None
    timeout: float | None
    fingerprint: str | None  # if set, only the model with this fingerprint may answer
    request_id: str  # its X-Request-Id, or empty
    data: bytes | None  # None until the call has ended

    # The endpoint sets these, unless the call is on the fast path.
    request: Request | None  # the engine's request, which the transport fails if the client leaves
    steps: Any  # the `Steps` that are left, while the call waits

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None: ...

    def fail(self, error: BaseException) -> None: ...
