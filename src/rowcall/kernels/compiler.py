"""How a loop is compiled: by Numba, once for each machine, and with the GIL released.

A loop calls only loops of its own file, since Numba's cache does not notice an edit of another file. There is
no `fastmath`, which would change bits, and no thread of Numba's own, which would not survive a fork.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
import numpy as np

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Without Numba's runtime a loop cannot allocate, but it counts no references, which would slow a lone row.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Loop, signature: Any = None) -> Loop:
    """For a loop that Python calls. Without a `signature`, it is compiled for its first call's types."""
    compiled: Any = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles it
        compiled.enable_caching()
    if signature:
        compiled.compile(signature)
        compiled.disable_compile()
    loop: Loop = compiled
    return loop


def kernels_by_type(function: Loop) -> dict[np.dtype[Any], Loop]:
    """One for float32 and one for float64.

    Each has a cache of its own: two processes that added to one at the same time could mix up its entries.
    """
    kernels = {}
    for dtype in map(np.dtype, ("float32", "float64")):
        function.__qualname__ = f"{function.__name__}_{dtype}"
        kernels[dtype] = kernel(function)
    return kernels


def step(function: Loop) -> Loop:
    """For a loop that only a kernel calls. It is cached as a part of that kernel."""
    loop: Loop = numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
    return loop
