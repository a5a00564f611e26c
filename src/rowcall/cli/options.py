"""Options that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rowcall.errors import InvalidInput

if TYPE_CHECKING:
    from rowcall.cache import Cache
    from rowcall.models import Model

MODEL_HELP = "An .onnx file, a server's URL, file.py:name or package.module:name."

Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--outputs", metavar="NAME", help="An output or inner tensor to keep. Repeat it for several."
    ),
]
Independence = Annotated[
    Literal["auto", "independent", "coupled"],
    typer.Option(help="Whether rows may be merged, split and cached one by one."),
]
Example = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A few real rows (.npy or .npz), from which a function's signature is learned."
    ),
]
CacheDir = Annotated[
    Path | None, typer.Option("--cache", metavar="DIR", help="Keep each row's result in this folder.")
]
CacheSize = Annotated[
    str | None,
    typer.Option("--cache-size", metavar="SIZE", help="The most disk it may take. [default: 4GiB]"),
]
CacheNamespace = Annotated[
    str | None,
    typer.Option("--cache-namespace", metavar="NAME", help="Stands for a model that has no fingerprint."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def load_model(
    source: str,
    outputs: list[str] | None,
    independence: str,
    example: Path | None,
    workers: int | None = None,
) -> "Model":
    from rowcall.models.loading import open_model

    return open_model(
        source,
        workers=workers,
        outputs=outputs,
        independence=independence,
        example=example and _arrays(example),
    )


def cache_from(folder: Path | None, size: str | None, namespace: str | None) -> "Cache | None":
    if folder is None:
        if size is not None or namespace is not None:
            raise InvalidInput("--cache-size and --cache-namespace need --cache DIR")
        return None
    from rowcall.cache import Cache

    if size is None:
        return Cache(folder, namespace=namespace)
    return Cache(folder, max_bytes=size_in_bytes(size, "--cache-size"), namespace=namespace)


def size_in_bytes(text: str, option: str) -> int:
    """Reads 2GB as 2,000,000,000 and 2GiB, or 2G, as a power of two."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", text.lower())
    if match is None:
        raise InvalidInput(f"{option}: expected a size such as 500MB or 2GiB, got {text!r}")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def _arrays(path: Path) -> object:
    import zipfile

    import numpy as np

    try:
        loaded = np.load(path)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidInput(
            f"--example: expected a .npy or .npz file of plain arrays, got {path}: {error}"
        ) from None
