"""Where one version of a served model comes from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rowcall.errors import without_passwords
from rowcall.models.model import Model
from rowcall.models.names import PLAN, URL, python_name
from rowcall.server.repository.stamps import Stamp
from rowcall.server.repository.triton_config import TensorSettings

Key = tuple[str, str]  # a model's name and version


class Store(Protocol):
    """Remote objects that have stand-ins on this machine. A source's location is then one of those."""

    def open(self, path: Path, open_model: Callable[[object], Model]) -> Model: ...

    def spelled(self, text: str) -> str:
        """With each stand-in's path as the object's URI."""


@dataclass(frozen=True)
class Source:
    """A model is loaded again when its source no longer equals the one that it came from."""

    name: str
    location: str  # what `load` takes
    named: bool = False  # the operator named this very model: it must load, and it may run code
    options: Mapping[str, Any] = field(default_factory=dict)  # from rowcall.toml
    tensors: TensorSettings | None = None  # from config.pbtxt
    folder: Path | None = None  # the served folder that it was found in, which its files may not leave
    labels: Stamp = field(default_factory=dict)  # the state of the files that `tensors` has labels from
    allow_code: bool = False
    is_remote: bool = False  # it is loaded only once it is called or has a role
    created: int = 0  # tells a registry's version from a deleted one of the same number
    store: Store | None = None

    def spelled(self, text: str) -> str:
        return as_utf8(without_passwords(self.store.spelled(text) if self.store else text))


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
