"""Metrics in Prometheus's text format."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise

from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route
from rowcall.server.request_stats import LATENCY_BOUNDS
from rowcall.server.rollout.status import status_of
from rowcall.wire.codec import Body

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0)
_SECONDS_EDGES = [0, *(LATENCY_BOUNDS.index(bound) + 1 for bound in _SECONDS), None]
_SIZES = [1 << step for step in range(13)]
_FAMILIES = {
    "model_ready": ("gauge", "Whether the model answers."),
    "model_loaded": ("gauge", "Whether it is in memory."),
    "source_trouble": ("gauge", "1 for a source that is down, or has an unfinished upload."),
    "model_load_failed": ("gauge", "Whether its last load failed."),
    "requests_total": ("counter", "Requests that were answered or failed."),
    "errors_total": ("counter", "Requests that failed, by cause."),
    "rows_total": ("counter", "Rows in accepted requests."),
    "rows_computed_total": ("counter", "Rows that the model answered."),
    "cache_hits_total": ("counter", "Rows answered without the model."),
    "cache_writes_dropped_total": ("counter", "Rows that the cache could not put on disk."),
    "verdicts_revoked_total": ("counter", "Times that a check or an audit showed the model to be coupled."),
    "captured_rows_total": ("counter", "Rows that the capture has written."),
    "capture_dropped_rows_total": ("counter", "Rows that the capture chose, but could not write."),
    "queue_rows": ("gauge", "Rows that wait for a worker."),
    "batch_rows": ("histogram", "Rows in a call of the model."),
    "request_seconds": ("histogram", "From a whole request's arrival to its reply."),
    "rollout_state": ("gauge", "1 for the version's state in its model's rollout."),
    "rollout_share": ("gauge", "Its share of the requests that name no version."),
    "shadow_rows_total": ("counter", "Distinct rows on which it was compared with the default."),
    "shadow_disagreements_total": ("counter", "Those on which it differs."),
    "shadow_errors_total": ("counter", "Mirrored rows that it failed on."),
    "shadow_skipped_total": ("counter", "Rows that were not mirrored, for lack of capacity."),
    "shadow_max_difference": ("gauge", "The largest difference from one of the default's values."),
    "shadow_seconds": ("gauge", "Its mean time for a mirrored request."),
    "shadow_default_seconds": ("gauge", "The default's mean time for the same requests."),
}
_SHADOW_FIELDS = {f: re.sub("^shadow_|_total$", "", f) for f in _FAMILIES if f.startswith("shadow_")}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def _prometheus(server: ServerContext) -> bytes:
    lines, families = defaultdict(list), dict(_FAMILIES)

    def add(family: str, value: float, suffix: str = "", **more: object) -> None:
        text = ",".join(f'{name}="{str(v).translate(_ESCAPES)}"' for name, v in (labels | more).items())
        lines[family].append(f"rowcall_{family}{suffix}{{{text}}} {value}")

    def histogram(family: str, bounds: Iterable[float], counts: list[int], total: float) -> None:
        for bound, count in zip([*bounds, "+Inf"], accumulate(counts), strict=True):
            add(family, count, "_bucket", le=bound)
        add(family, total, "_sum")
        add(family, sum(counts), "_count")

    for (name, version), slot in server.repository.slots.items():
        if slot.skipped:
            continue
        labels: dict[str, object] = {"model": name, "version": version}
        add("model_ready", int(slot.ready))
        add("model_load_failed", int(slot.reason not in ("", "unloaded")))
        add("model_loaded", int(slot.endpoint is not None))
        if slot.description is None:
            continue
        endpoint, requests = slot.endpoint, slot.stats
        stats, sizes = slot.engine_stats(), slot.counters.batches_by_size()
        add("requests_total", slot.stats.requests)
        for cause, count in requests.errors.items():
            add("errors_total", count, cause=cause)
        for counter in ("rows", "rows_computed", "cache_hits", "cache_writes_dropped", "verdicts_revoked"):
            add(f"{counter}_total", getattr(stats, counter))
        counters = endpoint and endpoint.engine.current().model.traits.counters
        for counter, value in counters().items() if counters else ():
            family = re.sub(r"\W", "_", counter, flags=re.ASCII) + "_total"
            if family not in _FAMILIES:
                families[family] = "counter", "Counted by the model since it was loaded."
                add(family, value)
        if server.capture:
            add("captured_rows_total", server.capture.written[name, version])
            add("capture_dropped_rows_total", server.capture.dropped[name, version])
        add("queue_rows", slot.waiting_rows)
        counts = [sizes.pop(size, (0, 0))[0] for size in _SIZES]
        histogram(
            "batch_rows", _SIZES, [*counts, sum(count for count, _ in sizes.values())], stats.rows_computed
        )
        latencies = [sum(requests.latencies[start:stop]) for start, stop in pairwise(_SECONDS_EDGES)]
        histogram("request_seconds", _SECONDS, latencies, requests.seconds)
    for source in server.repository.troubles:
        labels = {"source": source}
        add("source_trouble", 1)
    for name in [name for name, rollout in server.repository.rollouts.by_name.items() if rollout.is_active]:
        for each in status_of(server.repository, name).versions:
            labels = {"model": name, "version": each.version}
            add("rollout_state", 1, state=each.state)
            add("rollout_share", each.share)
            for family, field in _SHADOW_FIELDS.items() if each.shadow else ():
                if (figure := getattr(each.shadow, field)) is not None:
                    add(family, figure)
    return "".join(
        f"# HELP rowcall_{family} {text}\n# TYPE rowcall_{family} {kind}\n"
        + "".join(f"{n}\n" for n in lines[family])
        for family, (kind, text) in families.items()
    ).encode(errors="replace")


def _metrics(server: ServerContext, exchange: Exchange, _: Body) -> None:
    from prometheus_client import generate_latest  # the process's figures, and those of a model's own code

    exchange.reply(
        _prometheus(server) + generate_latest(), content_type=b"text/plain; version=0.0.4; charset=utf-8"
    )


ROUTES = [Route("GET", "/metrics", _metrics, "Prometheus metrics", "text/plain")]
