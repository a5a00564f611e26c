"""The Open Inference Protocol's names for element types."""

from typing import Any

import numpy as np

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

DATATYPES = {dtype: name for name, dtype in DTYPES.items()} | {
    np.dtype(str): "BYTES",
    np.dtype(bytes): "BYTES",
}
