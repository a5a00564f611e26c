"""An engine's limits, and what differs between its kinds of caller."""

import math
from dataclasses import dataclass
from numbers import Real

from rowcall.errors import InvalidInput, Option

INLINE_BUDGET = 0.0005  # seconds. A hand-over to a thread and back costs about as much as a batch this short
MAX_QUEUED_ROWS = 1 << 20
MAX_QUEUED_BYTES = 1 << 30
MAX_RUN = 600.0  # seconds


@dataclass(frozen=True, kw_only=True)
class Policy:
    sheds_load: bool = False  # refuse at once a request that could not be answered within its timeout
    waits_for_disk: bool = False  # a cache that falls behind slows the work down, instead of dropping rows
    on_event_loop: bool = False  # callers must not be kept busy, so large lookups are left to a worker
    regroups_rows: bool = False  # a request is some rows of a data set, cut off anywhere
    takes_categorical: bool = False  # an output of strings may be a `Categorical`
    follows_remote: bool = False  # the dispatcher itself starts a request over if a remote model is replaced


IN_PROCESS = Policy(follows_remote=True)
SERVING = Policy(sheds_load=True, on_event_loop=True)
BATCH_JOB = Policy(waits_for_disk=True, regroups_rows=True, takes_categorical=True)


def checked_timeout(timeout: float | None) -> float | None:
    """Seconds to wait, or None for no limit. A negative timeout has simply passed."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise InvalidInput(Option("timeout"), f": expected seconds or None, got {timeout!r}")
    return None if timeout > 1e9 else max(0.0, float(timeout))
