"""How a loop is compiled: by Numba, once for each machine, and with the GIL released.

A loop calls only loops of its own file, since Numba's cache does not notice an edit of another file. There is
no `fastmath`, which would change bits, and no thread of Numba's own, which would not survive a fork.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.caching import FunctionCache

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined, unused-ignore]
    raise ImportError("NUMBA_DISABLE_JIT is set, and the loops cannot run as Python")

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Without Numba's runtime a loop cannot allocate, but it counts no references, which would slow a lone row.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's own cache raises on a damaged file or a full disk. With this one, the loop is just compiled."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling may raise anything
            self._forget()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:  # the index is written first, so it may now point to the code of an older release
            self._forget()

    def _forget(self) -> None:
        with suppress(OSError):
            self.flush()


def kernel(function: Loop, signature: Any = None) -> Loop:
    """For a loop that Python calls. Without a `signature`, it is compiled for its first call's types."""
    compiled: Any = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles it
        compiled._cache = _Cache(function)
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
