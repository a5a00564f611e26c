"""The Open Inference Protocol's names for element types."""

from typing import Any

import numpy as np

from rowcall.errors import InvalidInput

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{
        f"{sign}INT{bits}": np.dtype(f"{sign}int{bits}".lower())
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}

DATATYPES: dict[np.dtype[Any], str] = {dtype: name for name, dtype in DTYPES.items()} | {
    np.dtype(str): "BYTES",
    np.dtype(bytes): "BYTES",
}


def dtype_named(datatype: str) -> np.dtype[Any]:
    if datatype not in DTYPES:
        raise InvalidInput(f"expected a datatype among {', '.join(DTYPES)}, got {datatype[:40]!r}")
    return DTYPES[datatype]
