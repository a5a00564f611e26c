"""What the server says about itself and its models, in the form that HTTP and gRPC share."""

from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

import rowcall
from rowcall.models.description import Description, Method
from rowcall.server.context import ServerContext
from rowcall.server.repository.repository import NO_WORKER, Repository
from rowcall.server.slot import Slot
from rowcall.tensors import TensorSpec
from rowcall.tensors.column import MISSING_WORDS
from rowcall.wire.oip.datatypes import DATATYPES

_ANY_BATCH = 2**31 - 1  # the engine splits a request of any size


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(TypedDict):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class Facts(TypedDict):
    """What the protocols have no field for. Another rowcall reads it when it loads this server's model."""

    fingerprint: str | None
    classes: list[Any] | None
    signature: list[list[tuple[str, str, tuple[int | None, ...] | None]]]
    keeps_small_types: list[str]  # inputs of float64 that are computed in float32 if they come so
    #: For each input that may be missing: whether NaN or "" says so, and its categories that only look so.
    takes_missing: dict[str, tuple[bool, list[str]]]
    independence: str
    reason: str
    random: bool
    row_for_row: bool


class TritonTensor(TypedDict):
    name: str
    data_type: str
    dims: list[int]


class TritonConfig(TypedDict):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[TritonTensor]
    output: list[TritonTensor]
    dynamic_batching: NotRequired[dict[Literal["max_queue_delay_microseconds"], int]]


class Duration(TypedDict):
    count: int
    ns: int


class BatchStatistics(TypedDict):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class ModelStatistics(TypedDict):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]


class Statistics(TypedDict):
    model_stats: list[ModelStatistics]


class IndexEntry(TypedDict):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


SERVER: ServerMetadata = {
    "name": "rowcall",
    "version": rowcall.__version__,
    "extensions": [
        *("binary_tensor_data", "classification", "model_configuration", "model_repository"),
        *("schedule_policy", "statistics"),
    ],
}


def model(server: ServerContext, name: str, method: Method) -> ModelMetadata:
    return {
        "name": name,
        "versions": sorted((each.version for each in server.repository.available(name)), key=int),
        "platform": method.traits.platform,
        "inputs": [tensor(spec) for spec in method.signature.inputs],
        "outputs": [tensor(spec) for spec in method.signature.outputs],
    }


def tensor(spec: TensorSpec) -> TensorMetadata:
    shape = [-1] if spec.shape is None else [-1 if n is None else n for n in spec.shape]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def classes(method: Method) -> list[Any] | None:
    return None if method.classes is None else list(map(_json_label, method.classes))


def facts(description: Description, pin: str | None) -> Facts:
    """Those of the default method, so that a model has one `signature` whether it is local or remote."""
    method = description.default
    verdict, sides = method.verdict, (method.signature.inputs, method.signature.outputs)
    return {
        "fingerprint": pin,
        "classes": classes(method),
        "signature": [[(spec.name, spec.type_name, spec.shape) for spec in side] for side in sides],
        "keeps_small_types": [spec.name for spec in sides[0] if spec.column.keeps_small_types],
        "takes_missing": {
            spec.name: (spec.column.empty_is_missing, _looking_missing(spec))
            for spec in sides[0]
            if spec.dtype.kind in "fU" and spec.column.takes_missing
        },
        "independence": verdict.word,
        "reason": verdict.reason,
        "random": verdict.random,
        "row_for_row": verdict.row_for_row,
    }


def triton_config(slot: Slot) -> TritonConfig:
    """Where there is a batch axis, `dims` leaves it out."""
    method, config = slot.describe().natural, slot.config
    batches = not method.verdict.coupled

    def described(spec: TensorSpec) -> TritonTensor:
        full = tensor(spec)
        kind = "TYPE_" + full["datatype"].replace("BYTES", "STRING")
        return {"name": spec.name, "data_type": kind, "dims": full["shape"][batches:]}

    document: TritonConfig = {
        "name": slot.name,
        "platform": method.traits.platform,
        "backend": "rowcall",
        "max_batch_size": _ANY_BATCH * batches,
        "input": [described(spec) for spec in method.signature.inputs],
        "output": [described(spec) for spec in method.signature.outputs],
    }
    if batches and config.mode == "batched":
        document["dynamic_batching"] = {"max_queue_delay_microseconds": round(config.max_wait * 1e6)}
    return document


def statistics(server: ServerContext, name: str | None = None, version: str | None = None) -> Statistics:
    if name:
        server.router.find(name, version)  # it raises for a model that is unknown or not loaded
    slots = server.repository.available(name or None)
    return {"model_stats": [_statistics(each) for each in slots if not version or each.version == version]}


def index(repository: Repository, only_ready: bool) -> list[IndexEntry]:
    return [
        {
            "name": name,
            "version": version,
            "state": "READY" if ready else "UNAVAILABLE",
            "reason": NO_WORKER if slot.endpoint and not ready else slot.reason,
        }
        for (name, version), slot in sorted(repository.slots.items())
        if (ready := slot.ready) or not only_ready
    ]


def _statistics(slot: Slot) -> ModelStatistics:
    stats, requests = slot.engine_stats(), slot.stats
    sizes, answered = slot.counters.batches_by_size(), sum(requests.latencies)
    # Triton's tools fail if a key is missing, or if the phases of a request have different counts.
    unmeasured = dict.fromkeys(("queue", "compute_input", "compute_output"), _duration(answered, 0))
    unmeasured |= dict.fromkeys(("cache_hit", "cache_miss"), _duration(0, 0))
    return {
        "name": slot.name,
        "version": slot.version,
        "last_inference": int(requests.last * 1000),
        "inference_count": stats.rows_computed + stats.cache_hits,
        "execution_count": stats.batches,
        "inference_stats": {
            "success": _duration(answered, requests.seconds),
            "fail": _duration(requests.errors.total(), 0),
            "compute_infer": _duration(answered, sum(seconds for _, seconds in sizes.values())),
            **unmeasured,
        },
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": _duration(count, 0),
                "compute_infer": _duration(count, seconds),
                "compute_output": _duration(count, 0),
            }
            for size, (count, seconds) in sizes.items()
        ],
    }


def _looking_missing(spec: TensorSpec) -> list[str]:
    return sorted(text for text in spec.column.known_strings if text.strip() in MISSING_WORDS)


def _duration(count: int, seconds: float) -> Duration:
    return {"count": count, "ns": int(seconds * 1e9)}


def _json_label(label: object) -> object:
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, int | float) else str(label)
