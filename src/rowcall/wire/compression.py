"""Compressed request bodies."""

import zlib

from rowcall.errors import InvalidInput

_WINDOWS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
ENCODINGS = _WINDOWS.keys()


def decompress(body: bytes | memoryview, encoding: bytes, limit: int) -> bytes | None:
    """None if the result would be over `limit` bytes. No more than that is ever decompressed."""
    inflater = zlib.decompressobj(_WINDOWS[encoding])
    try:
        data = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidInput(f"expected a body in {encoding.decode()}: {error}") from None
    if len(data) > limit:
        return None
    if not inflater.eof or inflater.unused_data:
        came = "more after it" if inflater.eof else "one that is cut short"
        raise InvalidInput(f"expected one whole {encoding.decode()} stream, got {came}")
    return data
