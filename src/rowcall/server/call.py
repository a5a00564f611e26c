"""What an endpoint needs from a transport."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from rowcall.wire.codec import InferenceCodec

Steps = Generator[None, None, None]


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
    on_failure: Callable[[], None] | None  # a canary sets it, to count the failures of each version
    data: bytes | None  # None until the call has ended

    # The endpoint sets these.
    request: Pending | None
    steps: Any  # the `Steps` that are left, while the call waits

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None: ...

    def fail(self, error: BaseException) -> None: ...
