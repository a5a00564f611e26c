"""What the server says about itself and its models, in the form that HTTP and gRPC share."""

from typing import Any

import numpy as np

import rowcall
from rowcall.models.model import Model
from rowcall.models.probe.verdict import verdict_of
from rowcall.server.endpoint import Served
from rowcall.server.repository.repository import NO_WORKER, Repository
from rowcall.tensors import TensorSpec
from rowcall.wire.oip.datatypes import DATATYPES

Document = dict[str, Any]

SERVER = {
    "name": "rowcall",
    "version": rowcall.__version__,
    "extensions": [
        *("binary_tensor_data", "classification", "model_configuration", "model_repository"),
        *("schedule_policy", "statistics"),
    ],
}
_ANY_BATCH = 2**31 - 1  # a request of any size is split


def model_of(served: Served) -> Model:
    return served.dispatcher.pool.version.model


def metadata(repository: Repository, served: Served) -> Document:
    model = model_of(served)
    return {
        "name": served.name,
        "versions": sorted((each.version for each in repository.ready(served.name)), key=int),
        "platform": model.traits.platform,
        "inputs": [_tensor(spec) for spec in model.signature.inputs],
        "outputs": [_tensor(spec) for spec in model.signature.outputs],
    }


def facts(served: Served) -> Document:
    """What the protocols have no field for. Another rowcall reads it when it loads this server's model."""
    version = served.dispatcher.pool.version
    model = version.model
    verdict, sides = verdict_of(model), (model.signature.inputs, model.signature.outputs)
    return {
        "fingerprint": version.pin,
        "classes": None if model.classes is None else list(map(_plain, model.classes)),
        "signature": [[(spec.name, spec.dtype.name, spec.shape) for spec in side] for side in sides],
        "independence": verdict.word,
        "reason": verdict.reason,
        "random": verdict.random,
        "row_for_row": verdict.row_for_row,
    }


def config(served: Served) -> Document:
    """Triton's ModelConfig. Where there is a batch axis, `dims` leaves it out."""
    model, options = model_of(served), served.dispatcher.config
    batches = verdict_of(model) != "coupled"

    def described(spec: TensorSpec) -> Document:
        tensor = _tensor(spec)
        kind = "TYPE_" + tensor["datatype"].replace("BYTES", "STRING")
        return {"name": spec.name, "data_type": kind, "dims": tensor["shape"][batches:]}

    document = {
        "name": served.name,
        "platform": model.traits.platform,
        "backend": "rowcall",
        "max_batch_size": _ANY_BATCH * batches,
        "input": [described(spec) for spec in model.signature.inputs],
        "output": [described(spec) for spec in model.signature.outputs],
    }
    if batches and options.mode == "batched":
        document["dynamic_batching"] = {"max_queue_delay_microseconds": round(options.max_wait * 1e6)}
    return document


def statistics(repository: Repository, name: str | None, version: str | None) -> Document:
    if name:
        repository.find(name, version)
    chosen = [each for each in repository.ready(name or None) if not version or each.version == version]
    return {"model_stats": [_statistics(served) for served in chosen]}


def index(repository: Repository, only_ready: bool) -> list[Document]:
    return [
        {
            "name": name,
            "version": version,
            "state": "READY" if answers else "UNAVAILABLE",
            "reason": NO_WORKER if e.served and not answers else e.reason,
        }
        for (name, version), e in sorted(repository.entries.items())
        if (answers := e.answers) or not only_ready
    ]


def _statistics(served: Served) -> Document:
    stats, traffic = served.dispatcher.stats(), served.traffic
    sizes, answered = served.dispatcher.counters.batches_by_size(), sum(traffic.latencies)
    # Triton's tools read every one of these without looking whether it is there.
    unmeasured = dict.fromkeys(
        ("queue", "compute_input", "compute_output", "cache_hit", "cache_miss"), _span(0, 0)
    )
    return {
        "name": served.name,
        "version": served.version,
        "last_inference": int(traffic.last * 1000),
        "inference_count": stats.rows_computed + stats.cache_hits,
        "execution_count": stats.batches,
        "inference_stats": {
            "success": _span(answered, traffic.seconds),
            "fail": _span(traffic.errors.total(), 0),
            "compute_infer": _span(answered, sum(seconds for _, seconds in sizes.values())),
            **unmeasured,
        },
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": _span(count, 0),
                "compute_infer": _span(count, seconds),
                "compute_output": _span(count, 0),
            }
            for size, (count, seconds) in sizes.items()
        ],
    }


def _span(count: int, seconds: float) -> Document:
    return {"count": count, "ns": int(seconds * 1e9)}


def _tensor(spec: TensorSpec) -> Document:
    shape = [-1] if spec.shape is None else [-1 if n is None else n for n in spec.shape]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def _plain(label: object) -> object:
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, int | float) else str(label)
