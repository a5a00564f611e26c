"""Options that several commands share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rowcall.errors import InvalidInput, needs_extra

if TYPE_CHECKING:
    from rowcall.cache import Cache
    from rowcall.models import Model

MODEL_HELP = (
    "An .onnx, .pt2, .skops or .joblib file, a split or Hugging Face folder, hf://owner/repo, a server's "
    "URL, file.py:name or package.module:name."
)

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Outputs = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="An output or inner tensor to keep. Repeat it for several."),
]
Independence = Annotated[
    Literal["auto", "independent", "coupled"],
    typer.Option(help="Whether rows may be merged, split and cached one by one."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Processes = Annotated[
    bool,
    typer.Option("--processes", help="Run the model in worker processes: it holds the GIL, or may crash."),
]


@dataclass(kw_only=True)
class Loading:
    outputs: Outputs = None
    device: Annotated[
        list[str] | None,
        typer.Option("--device", metavar="KIND", help="cpu, cuda or cuda:1. Repeat it for several."),
    ] = None
    independence: Independence = "auto"
    example: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A few real rows (.npy, .npz or .parquet), to learn a signature from."
        ),
    ] = None
    place: Annotated[
        list[str] | None,
        typer.Option(metavar="STAGE=DEVICE", help="Run a split model's stage on a device or at a URL."),
    ] = None
    pooling: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="mean, cls, max, last, mean_sqrt_len or weighted_mean. [default: from the model's files]",
        ),
    ] = None
    normalize: Annotated[
        bool | None, typer.Option(help="Scale embeddings to length 1. [default: from the model's files]")
    ] = None

    def load(self, source: str, workers: int | None = None) -> "Model":
        from rowcall.models.loading import open_model

        converted = {
            "example": self.example and read_example(self.example),
            "place": self.place and pairs_from(self.place, "--place", "STAGE=DEVICE once for each stage"),
        }
        model = open_model(source, workers=workers, **vars(self) | converted)
        model._untouched = True
        return model


@dataclass(kw_only=True)
class Caching:
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep each row's result in this folder.")
    ] = None
    cache_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most disk it may take. [default: 4GiB]")
    ] = None
    cache_namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="Stands for a model that has no fingerprint.")
    ] = None

    def settings(self) -> "Cache | None":
        if self.cache is None:
            if self.cache_size is not None or self.cache_namespace is not None:
                raise InvalidInput("--cache-size and --cache-namespace need --cache DIR")
            return None
        from rowcall.cache import Cache

        if self.cache_size is None:
            return Cache(self.cache, namespace=self.cache_namespace)
        size = size_in_bytes(self.cache_size, "--cache-size")
        return Cache(self.cache, max_bytes=size, namespace=self.cache_namespace)


def pairs_from(arguments: list[str], option: str, form: str) -> dict[str, str]:
    pairs = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    if len(pairs) < len(arguments):
        raise InvalidInput(f"{option}: expected {form}, got {' '.join(arguments)}")
    return pairs


def size_in_bytes(text: str, option: str) -> int:
    """Reads 2GB as 2,000,000,000 and 2GiB, or 2G, as a power of two."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", text.lower())
    if match is None:
        raise InvalidInput(f"{option}: expected a size such as 500MB or 2GiB, got {text!r}")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def read_example(path: Path) -> object:
    import zipfile

    import numpy as np

    try:
        if path.suffix.lower() == ".parquet":  # an estimator wants its columns' pandas types
            with needs_extra("sklearn", "An example in Parquet"):
                import pandas

            return pandas.read_parquet(path)
        loaded = np.load(path)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidInput(
            f"--example: expected .parquet, or a .npy or .npz file of plain arrays, got {path}: {error}"
        ) from None
