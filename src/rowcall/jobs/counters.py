"""What a model counts while a job runs, and the notices for it."""

import logging
from collections import Counter

from rowcall.errors import Option
from rowcall.models.model import Model

log = logging.getLogger("rowcall")


def counters_of(model: Model) -> Counter[str]:
    """So far in this process. A job's own are the difference between two calls."""
    return Counter(model.traits.counters() if model.traits.counters else {})


def report_counters(counts: Counter[str]) -> None:
    if unseen := counts["unseen_categories"]:
        log.warning(
            "categories that the model never saw, so that its answers may be poor: %s cells", f"{unseen:,}"
        )
    if counts["optimizer_mismatches"]:
        log.error(
            "the model's faster form gave another answer than its library. This is a fault in rowcall: run "
            "the job again with %s",
            Option("optimize", "off"),
        )
