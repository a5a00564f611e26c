"""The parts of Triton's config.pbtxt that decide which model answers, and in which shapes."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from google.protobuf.text_format import ParseError

from rowcall.errors import ModelError
from rowcall.server.repository import pbtxt
from rowcall.server.repository.stamps import Stamp, stamp_of

FILE = "config.pbtxt"
_READ = ("name", "input", "output", "version_policy", "default_model_filename")


@dataclass(frozen=True)
class Reshape:
    """Both shapes leave the batch axis out, and their free axes (-1) stand for each other in order."""

    side: str  # "input" or "output"
    name: str
    dims: tuple[int, ...]  # as the caller sees it
    shape: tuple[int, ...]  # as the model does


@dataclass(frozen=True)
class TensorSettings:
    has_batch_axis: bool
    reshapes: tuple[Reshape, ...]
    labels: dict[str, tuple[str, ...]]  # by output


@dataclass(frozen=True)
class TritonConfig:
    filename: str | None
    latest: int | None  # how many of the highest versions are served
    specific: frozenset[int] | None
    tensors: TensorSettings
    ignored: frozenset[str]  # keys
    labels: Stamp  # the state of their files

    def chosen(self, versions: Collection[int]) -> Collection[int]:
        return sorted(versions, reverse=True)[: self.latest] if self.specific is None else self.specific


def read(folder: Path) -> TritonConfig:
    try:
        return _config(folder, pbtxt.parse((folder / FILE).read_text("utf-8-sig")))
    except (AttributeError, TypeError):
        raise ModelError(
            f"{folder / FILE} is not a Triton configuration: a key has a value of another kind"
        ) from None
    except (OSError, ValueError, ParseError, RecursionError) as error:
        raise ModelError(f"cannot follow {folder / FILE}: {error}") from None


def _config(folder: Path, message: pbtxt.Message) -> TritonConfig:
    policy = _one(message, "version_policy", {})
    if policy.keys() - {"latest", "all", "specific"} or len(policy) > 1:
        raise ValueError(f"expected a version_policy of latest, all or specific, got {', '.join(policy)}")
    latest = None if "all" in policy else int(_one(_one(policy, "latest", {}), "num_versions", 1))
    specific = frozenset(_numbers(_one(policy, "specific"), "versions")) if "specific" in policy else None
    reshapes = tuple(
        Reshape(
            side, _one(each, "name", ""), _numbers(each, "dims"), _numbers(_one(each, "reshape"), "shape")
        )
        for side in ("input", "output")
        for each in message.get(side, ())
        if "reshape" in each
    )
    files = {
        _one(each, "name", ""): folder / name
        for each in message.get("output", ())
        if (name := _file_name(each, "label_filename"))
    }
    stamp = stamp_of(files.values())
    labels = {n: tuple(f.read_text("utf-8-sig").removesuffix("\n").split("\n")) for n, f in files.items()}
    tensors = TensorSettings(int(_one(message, "max_batch_size", 0)) > 0, reshapes, labels)
    filename = _file_name(message, "default_model_filename")
    ignored = frozenset(message.keys() - _READ)
    return TritonConfig(filename, latest, specific, tensors, ignored, stamp)


def _one(message: pbtxt.Message, key: str, default: object = None) -> Any:
    if len(values := message.get(key, [default])) != 1:
        raise ValueError(f"expected one {key}, got {len(values)}")
    return values[0]


def _numbers(message: pbtxt.Message, key: str) -> tuple[int, ...]:
    return tuple(map(int, message.get(key, ())))


def _file_name(message: pbtxt.Message, key: str) -> str | None:
    name: str = _one(message, key, "")
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise ValueError(f"expected a {key} within the model's folder, got {name!r}")
    return name or None
