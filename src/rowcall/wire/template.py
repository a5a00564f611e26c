"""Request templates, which let the server decode and encode many small requests at once."""

from collections.abc import Hashable, Sequence
from typing import Any

from rowcall.memo import Memo
from rowcall.tensors import Signature, Tensors
from rowcall.wire.codec import DecodedRequest, ModelInfo, Reply

MAX_TEMPLATE_BYTES = 4096  # of a request without its values


class RequestTemplate:
    """Everything in a small request except its values and its id.

    Most of the cost of a one-row request is making its arrays. Requests with the same template are checked
    once, and share one set of arrays.
    """

    rows: int  # in each request
    request: DecodedRequest  # with no inputs and no id, and with its timeout rounded down

    def take_kept(self, values: Sequence[Any], model: ModelInfo) -> Tensors:
        """Before `join`: takes the fields that pass through out of the values."""
        return {}

    def join(self, values: Sequence[Any], signature: Signature) -> Tensors:
        """The inputs of several requests as one batch, in order. It raises if any of them is wrong."""
        raise NotImplementedError

    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        """Each request's reply, as the codec would encode it. None if the codec must encode them itself."""
        raise NotImplementedError


Match = tuple[RequestTemplate, Any, str | None]  # a request's template, its values for `join`, and its id


class TemplateCache(Memo[Hashable, Any]):
    """The templates of recent requests, in every protocol.

    A key starts with a word for its kind, so that one kind of key never finds the template of another.
    Plain bytes, which are the quickest to look up, are kept for the Open Inference Protocol over HTTP.
    """

    def __init__(self) -> None:
        super().__init__(512)
