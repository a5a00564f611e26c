"""Where one version of a served model comes from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rowcall.models.names import PLAN, URL, python_name
from rowcall.server.repository.triton_config import TensorSettings

Key = tuple[str, str]  # a model's name and version


@dataclass(frozen=True)
class Source:
    """A model is loaded again when its source no longer equals the one that it came from."""

    name: str
    location: str  # what `load` takes
    named: bool = False  # the operator named this very model: it must load, and it may run code
    options: Mapping[str, Any] = field(default_factory=dict)  # from rowcall.toml
    tensors: TensorSettings | None = None  # from config.pbtxt
    folder: Path | None = None  # the served folder that it was found in, which its files may not leave


def file_of(location: str) -> Path | None:
    python = python_name(location)
    if URL.match(location) or (python and not python["module"].endswith(".py")):
        return None
    path = Path(python["module"] if python else location).expanduser()
    if path.is_dir():
        return path / (PLAN if (path / PLAN).exists() else "config.json")
    return path


def as_utf8(text: str) -> str:
    """A file's name may be any bytes, which no reply can hold."""
    return text.encode(errors="backslashreplace").decode()
