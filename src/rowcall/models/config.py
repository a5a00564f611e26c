"""A model's options. Each is one field here, from which its keyword, its flag and its check are made."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rowcall.device import Device
from rowcall.errors import InvalidInput, Option, UnsuitedOption
from rowcall.models import option_values as values

if TYPE_CHECKING:
    from rowcall.tensors import Signature

INDEPENDENCE = ("auto", "independent", "coupled")
SEARCHED = ("exact", "fast")  # the levels that try candidates and time them
OPTIMIZE = ("off", "auto", *SEARCHED)
_BOUNDS = ("min_cosine", "min_agreement", "max_difference")
LAYOUTS = ("nchw", "nhwc", "nchw-bgr", "nhwc-bgr")
POOLINGS = ("mean", "cls", "max", "last", "mean_sqrt_len", "weighted_mean")


@dataclass(frozen=True)
class Flag:
    """An option on the command line. `parse` turns a value of `type` into the option's."""

    type: object
    help: str
    metavar: str | None = None
    parse: values.Check | None = None


@dataclass(frozen=True, kw_only=True)
class Declaration:
    check: values.Check | None = None
    flag: Flag | None = None
    only_for: str | None = None
    """The models that take it, in words. Their registry rows list it, and other models refuse it."""


def option(default: Any = None, **declaration: Any) -> Any:
    return field(default=default, metadata={Declaration: Declaration(**declaration)})


def declarations(options: Any) -> dict[str, Declaration]:
    """Those of a class of options, or of an instance."""
    return {each.name: each.metadata[Declaration] for each in fields(options)}


def checked(name: str, check: values.Check, value: object) -> Any:
    try:
        return check(value)
    except ValueError as error:
        raise InvalidInput(Option(name), ": ", error) from None


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `load`. A backend's fingerprint must cover each one that changes its answers."""

    outputs: Iterable[str] | str | None = option(
        check=values.names,
        flag=Flag(list[str], "An output or inner tensor to keep. Repeat it for several.", "NAME"),
    )
    device: str | Device | Sequence[str | Device] | None = option(
        check=values.devices,
        flag=Flag(list[str], "cpu, cuda or cuda:1. Repeat it for several.", "KIND"),
        only_for="an ONNX, PyTorch or text model that rowcall loads itself",
    )
    independence: str = option(
        "auto",
        check=values.one_of(INDEPENDENCE),
        flag=Flag(Literal[INDEPENDENCE], "Whether rows may be merged, split and cached one by one."),
    )
    signature: "Signature | None" = option(
        check=values.signature, only_for="a callable, a module, an estimator or a URL"
    )
    example: object = option(
        flag=Flag(Path, "A few real rows (.npy, .npz or .parquet), to learn a signature from.", "FILE")
    )
    place: Mapping[str | int, str | Device] | None = option(
        check=values.expect(lambda value: isinstance(value, Mapping), "a dict from stages to devices"),
        flag=Flag(
            list[str],
            "Run a split model's stage on a device or at a URL.",
            "STAGE=DEVICE",
            partial(values.pairs, form="STAGE=DEVICE once for each stage"),
        ),
        only_for="a folder written by `rowcall split`",
    )
    pooling: str | None = option(
        check=values.one_of(POOLINGS),
        flag=Flag(str, f"One of {', '.join(POOLINGS)}. [default: from the model's files]", "KIND"),
        only_for="an embedding model",
    )
    normalize: bool | None = option(
        check=values.boolean,
        flag=Flag(bool, "Scale embeddings to length 1. [default: from the model's files]"),
        only_for="an embedding model",
    )
    truncate: bool = option(
        False,
        check=values.boolean,
        flag=Flag(bool, "Classify as much of a long text as fits, and do not refuse it."),
        only_for="a text classifier",
    )
    check_spelling: bool = option(
        True,
        check=values.boolean,
        flag=Flag(bool, "Refuse a category that the model knows in another spelling, such as PRO for pro."),
        only_for="a scikit-learn estimator, a booster, an MLflow model or an ONNX graph",
    )
    image_size: int | Sequence[int] | str | None = option(
        check=values.image_size,
        flag=Flag(str, "Take image files, resized to N or HxW. With a crop, N is the short side.", "N"),
    )
    image_crop: int | Sequence[int] | str | None = option(
        check=values.image_size, flag=Flag(str, "Then cut out the centre: N or HxW pixels.", "N")
    )
    image_mean: float | Sequence[float] | str | None = option(
        check=values.by_channel,
        flag=Flag(
            str, "Subtract this from pixels that go from 0 to 1. An input of floats needs it.", "R,G,B"
        ),
    )
    image_std: float | Sequence[float] | str | None = option(
        check=partial(values.by_channel, above=0),
        flag=Flag(str, "Then divide by this. [default: 1]", "R,G,B"),
    )
    image_layout: str | None = option(
        check=values.one_of(LAYOUTS),
        flag=Flag(str, f"One of {', '.join(LAYOUTS)}. [default: from the input's shape]", "AXES"),
    )
    optimize: str = option(
        "auto",
        check=values.one_of(OPTIMIZE),
        flag=Flag(Literal[OPTIMIZE], "Whether to run a faster form of the model, with its answers checked."),
    )
    min_cosine: float | None = option(
        check=values.share,
        flag=Flag(
            float, "For fast: the least cosine to the original's embedding. [default: 0.999]", "COSINE"
        ),
    )
    min_agreement: float | None = option(
        check=values.share,
        flag=Flag(float, "For fast: the least share of labels to keep. [default: 0.995]", "SHARE"),
    )
    max_difference: float | None = option(
        check=values.amount,
        flag=Flag(float, "For fast: the most that a value may move. [default: 1% of its range]", "AMOUNT"),
    )
    api_key: str | None = option(only_for="a URL")
    timeout: float | None = option(check=values.seconds, only_for="a URL")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The keywords of `Engine`."""

    workers: int | None = option(
        check=values.count, flag=Flag(int, "Threads or processes a model. [default: from the usable CPUs]")
    )
    mode: str = option(
        "batched",
        check=values.one_of(("batched", "sequential", "inplace")),
        flag=Flag(Literal["batched", "sequential"], "Merge requests, or not."),
    )
    balance: str = option("fifo", check=values.one_of(("fifo", "round_robin")))
    max_batch: int | None = option(
        check=values.count, flag=Flag(int, "Rows a batch. [default: from run time]")
    )
    max_wait: float = option(0.0, check=values.wait, flag=Flag(float, "Seconds to wait for a fuller batch."))
    max_queue: int | None = option(
        check=values.count, flag=Flag(int, "Waiting rows a model. [default: 1,048,576]")
    )
    processes: bool = option(
        False,
        check=values.expect(lambda value: isinstance(value, bool), "True or False (`workers` says how many)"),
        flag=Flag(bool, "Run the model in worker processes: it holds the GIL, or may crash."),
    )
    max_run: float | None = option(check=values.seconds)
    cache: object = option(flag=Flag(Path, "Keep each row's result in this folder.", "DIR"))


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """What Python callers say with a `Cache`."""

    cache_size: int | None = option(
        flag=Flag(str, "The most disk it may take. [default: 4GiB]", "SIZE", values.size_in_bytes)
    )
    cache_namespace: str | None = option(
        flag=Flag(str, "Stands for a model that has no fingerprint.", "NAME")
    )


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """The keywords of `predict` that rowcall.toml has too."""

    threshold: float | None = option(check=values.share)
    positive: bool | int | str | None = option()
    scores: str = option("auto")
    output: str | None = option()
    classes: list[int | str] | str | None = option()
    keep: list[str] | str | None = option(check=values.names)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(AnswerOptions, CacheOptions, EngineOptions, LoadOptions):
    """How to load, run and cache one model. Making one checks it."""

    if TYPE_CHECKING:  # as their checks leave them
        outputs: list[str] | None = None
        image_size: int | tuple[int, int] | None = None
        image_crop: int | tuple[int, int] | None = None
        image_mean: tuple[float, ...] | None = None
        image_std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if check := declarations(self)[name].check:
                object.__setattr__(self, name, checked(name, check, value))
        if self.processes and sys.platform != "linux":
            raise InvalidInput(Option("processes"), f": expected Linux, got {sys.platform}")
        if self.max_run is not None and not self.processes:
            needed = Option("processes", True)
            raise InvalidInput(Option("max_run"), " needs ", needed, ", since a thread cannot be stopped")
        for name in _BOUNDS:
            if getattr(self, name) is not None and self.optimize != "fast":
                raise InvalidInput(Option(name), f" is a bound of the level 'fast', got {self.optimize!r}")
        if self.cache is None and (self.cache_size is not None or self.cache_namespace is not None):
            both = Option("cache_size"), " and ", Option("cache_namespace")
            raise InvalidInput(*both, " need ", Option("cache"), " DIR")

    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        pairs = ((each, getattr(self, each.name)) for each in fields(self))
        return {f.name: v for f, v in pairs if not (type(v) is type(f.default) and v == f.default)}

    @property
    def image_options(self) -> list[str]:
        """Any of these gives a model of tensors a raw method."""
        return [name for name in self.given() if name.startswith("image_")]

    @property
    def devices(self) -> tuple[Device, ...]:
        """Empty unless the user chose."""
        return () if self.device is None else values.devices(self.device)

    @property
    def one_device(self) -> Device:
        """The device that a backend runs on. For several, `on_each_device` makes a config for each."""
        device = self.devices[0] if self.devices else Device()
        if device.kind not in ("cpu", "cuda") or (device.kind == "cpu" and device.index):
            raise InvalidInput(Option("device"), f": expected 'cpu', 'cuda' or 'cuda:N', got {str(device)!r}")
        return device

    def allow(self, model: object, allowed: Iterable[str]) -> None:
        """Refuse the options that are only for other models, which would otherwise be ignored in silence."""
        on_cpu = all(device == Device() for device in self.devices)  # every model can run there
        for name, value in self.given().items():
            only_for = declarations(self)[name].only_for
            if only_for and name not in allowed and not (name == "device" and on_cpu):
                raise UnsuitedOption(
                    Option(name, False if value is False else None),
                    f" is for {only_for}, got {model}",
                    option=name,
                )

    def without_search(self) -> "ModelConfig":
        """For loading the original, whose candidates are tried later."""
        return replace(self, optimize="auto", min_cosine=None, min_agreement=None, max_difference=None)

    def for_other_process(self) -> "ModelConfig":
        """What a backend needs to load the same model again, with one thread a run."""
        kept = {name: value for name, value in self.given().items() if name in declarations(LoadOptions)}
        return replace(ModelConfig(**kept), example=None, workers=sys.maxsize)
