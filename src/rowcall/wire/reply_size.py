"""Refuses a request whose reply would be too large, before the model runs."""

import math

from rowcall.errors import InvalidInput
from rowcall.wire.codec import DecodedRequest, ModelInfo
from rowcall.wire.oip.json_tensors import check_reply_size

MAX_OUTPUT_BYTES = 1 << 31  # no gRPC message can be larger


def check_declared_size(request: DecodedRequest, model: ModelInfo) -> None:
    """A free axis counts as 1, so the codec checks the real outputs again."""
    first = next(iter(request.inputs.values()), None)
    if first is None or not first.ndim or len(first) < 2 or not model.row_axis.takes_many_rows:
        return
    rows, size = len(first), 0
    for spec in model.signature.outputs:
        if spec.has_rows and (request.outputs is None or spec.name in request.outputs):
            values = rows * math.prod([1 if n is None else n for n in (spec.shape or ())[1:]])
            size += values * spec.dtype.itemsize
            if not (request.wants_binary(spec.name) or request.top or request.is_reduced):
                check_reply_size(values)
    if size > MAX_OUTPUT_BYTES:
        raise InvalidInput(
            f"expected outputs of at most {MAX_OUTPUT_BYTES:,} bytes, but {rows:,} rows give {size:,}: "
            "send fewer rows"
        )
