"""The figures behind /metrics and /ui."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

from rowcall.server import metadata as documents
from rowcall.server.apis.sample_request import sample_request
from rowcall.server.repository.repository import Repository
from rowcall.server.request_stats import LATENCY_BOUNDS

_SIZES = [1 << step for step in range(13)]
_FAMILIES = {
    "model_ready": ("gauge", "Whether the model answers."),
    "model_load_failed": ("gauge", "Whether its last load failed."),
    "requests_total": ("counter", "Requests that were answered or failed."),
    "errors_total": ("counter", "Requests that failed, by cause."),
    "rows_total": ("counter", "Rows in accepted requests."),
    "rows_computed_total": ("counter", "Rows that the model answered."),
    "cache_hits_total": ("counter", "Rows answered without the model."),
    "cache_writes_dropped_total": ("counter", "Rows that the cache could not put on disk."),
    "queue_rows": ("gauge", "Rows that wait for a worker."),
    "batch_rows": ("histogram", "Rows in a call of the model."),
    "request_seconds": ("histogram", "From a whole request's arrival to its reply."),
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def prometheus(repository: Repository) -> bytes:
    lines = defaultdict(list)

    def add(family: str, value: float, suffix: str = "", **more: object) -> None:
        text = ",".join(f'{name}="{str(v).translate(_ESCAPES)}"' for name, v in (labels | more).items())
        lines[family].append(f"rowcall_{family}{suffix}{{{text}}} {value}")

    def histogram(family: str, bounds: Iterable[float], counts: list[int], total: float) -> None:
        for bound, count in zip([*bounds, "+Inf"], accumulate(counts), strict=True):
            add(family, count, "_bucket", le=bound)
        add(family, total, "_sum")
        add(family, sum(counts), "_count")

    for (name, version), entry in repository.entries.items():
        labels: dict[str, object] = {"model": name, "version": version}
        add("model_ready", int(entry.answers))
        add("model_load_failed", int(entry.reason not in ("", "unloaded")))
        if entry.served is None:
            continue
        dispatcher, traffic = entry.served.dispatcher, entry.served.traffic
        stats, sizes = dispatcher.stats(), dispatcher.counters.batches_by_size()
        add("requests_total", sum(traffic.latencies) + traffic.errors.total())
        for cause, count in traffic.errors.items():
            add("errors_total", count, cause=cause)
        for counter in ("rows", "rows_computed", "cache_hits", "cache_writes_dropped"):
            add(f"{counter}_total", getattr(stats, counter))
        add("queue_rows", dispatcher.pool.waiting_rows)
        counts = [sizes.pop(size, (0, 0))[0] for size in _SIZES]
        histogram(
            "batch_rows", _SIZES, [*counts, sum(count for count, _ in sizes.values())], stats.rows_computed
        )
        histogram("request_seconds", LATENCY_BOUNDS, traffic.latencies, traffic.seconds)
    return "".join(
        f"# HELP rowcall_{family} {text}\n# TYPE rowcall_{family} {kind}\n"
        + "".join(f"{n}\n" for n in lines[family])
        for family, (kind, text) in _FAMILIES.items()
    ).encode(errors="replace")


def dashboard(repository: Repository, *, with_samples: bool) -> list[documents.Document]:
    """Totals, from which the page works out rates."""
    models = documents.index(repository, only_ready=False)
    for document in models:
        if served := repository.entries[document["name"], document["version"]].served:
            model, traffic = documents.model_of(served), served.traffic
            document |= vars(served.dispatcher.stats()) | {
                "inputs": list(map(str, model.signature.inputs)),
                "outputs": list(map(str, model.signature.outputs)),
                "independence": str(model.independence),
                "answered": sum(traffic.latencies),
                "seconds": traffic.seconds,
                "errors": traffic.errors.total(),
                "queued": served.dispatcher.pool.waiting_rows,
                "cached": served.dispatcher.config.cache is not None,
                "sample": sample_request(model) if with_samples else None,
            }
    return models
