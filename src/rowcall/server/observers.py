"""How a shadow or a capture learns of the requests that an endpoint has answered."""

import logging
from collections.abc import Callable, Sequence

import msgspec

from rowcall.engine.serving_engine import VersionHandle
from rowcall.server.call import Call
from rowcall.server.errors import origin_of
from rowcall.tensors import Tensors

log = logging.getLogger("rowcall")


class Answered(msgspec.Struct, frozen=True):
    """One request, or several that ran as one. An observer may keep the arrays, but must not change them."""

    handle: VersionHandle
    inputs: Tensors  # as the signature's check left them
    outputs: Tensors  # only those that were asked for
    calls: Sequence[Call]
    rows: Sequence[int]  # of each call, in the order of the arrays' rows
    seconds: float  # since the first of the requests came
    config: str = ""  # the text that a GraphPipe request may carry for the model
    ids: Sequence[str | None] = ()  # of each call, where its protocol has one in the message
    kept: Tensors | None = None  # the fields of the records that pass through


#: It is called on the event loop's thread, after the reply, so it must not wait or do much.
Observer = Callable[[Answered], None]


def notify(observers: Sequence[Observer], answered: Answered) -> None:
    """An observer's failure is no caller's."""
    for observer in tuple(observers):  # another thread may add or remove one
        try:
            observer(answered)
        except Exception as error:
            log.error("an observer of %s failed with %s", answered.handle.name, origin_of(error))
