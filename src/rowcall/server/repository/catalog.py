"""Which models the operator named: files, URLs, Python names, and what is in folders."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rowcall.errors import InvalidInput
from rowcall.models.names import HUB, PLAN, URL, python_name
from rowcall.models.registry import backend_for

Key = tuple[str, str]  # a model's name and version


class Catalog:
    """Folders are read again on every call, so models that are added to them later are found too."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.named: dict[Key, str] = {}
        self._folders: list[tuple[str | None, Path]] = []
        for argument in arguments:
            name, equals, source = argument.partition("=")
            own = name if equals and name and "/" not in name and not os.path.exists(argument) else None
            source = source if own else argument
            if os.path.isdir(source) and not backend_for(Path(source)):
                self._folders.append((own, Path(source)))
            elif self.named.setdefault((own or _name_of(source), "1"), source) is not source:
                raise InvalidInput(
                    f"two models are named {own or _name_of(source)!r}: name one, as in a={source}"
                )
        found = [*self.named, *(key for key, _ in self._in_folders())]
        if clashes := [key for key in set(found) if found.count(key) > 1]:
            raise InvalidInput(f"two models are named {clashes[0][0]!r}: rename one")
        #: Whether there is more than one name, or may be later.
        self.several = len(self.named) > 1 or bool(self._folders)

    def sources(self) -> dict[Key, str]:
        return dict(self._in_folders()) | self.named

    def _in_folders(self) -> Iterator[tuple[Key, str]]:
        for name, folder in self._folders:
            # A folder is one model if the operator gave it a name, or if it holds versions.
            if name or any(version != "" for version, _ in _versions(folder)):
                models = [(name or folder.resolve().name, folder)]
            else:
                models = [
                    (child.stem if child.is_file() else child.name, child) for child in _children(folder)
                ]
            for its_name, path in models:
                files = [("", path)] if _is_model(path) else _versions(path)
                yield from (((its_name, version or "1"), str(file)) for version, file in files)


def file_of(source: str) -> Path | None:
    python = python_name(source)
    if URL.match(source) or (python and not python["module"].endswith(".py")):
        return None
    path = Path(python["module"] if python else source).expanduser()
    if path.is_dir():
        return path / (PLAN if (path / PLAN).exists() else "config.json")
    return path


def _name_of(source: str) -> str:
    if source.startswith(HUB):
        return "".join(source.removeprefix(HUB).partition("@")[0].split("/")[1:2]) or "model"
    if os.path.isdir(source):
        return Path(os.path.abspath(source)).name
    if URL.match(source):
        path = urlsplit(source).path.rstrip("/").removesuffix("/infer").partition("/versions/")[0]
        return unquote(path.rpartition("/")[2]) or "model"
    file = file_of(source)
    return file.stem if file else source.partition(":")[0].rpartition(".")[2]


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    return []


def _is_model(path: Path) -> bool:
    """Never a pickle: anyone who can write to a served folder could otherwise run code."""
    backend = backend_for(path)
    return backend is not None and not backend.runs_code


def _versions(folder: Path) -> list[tuple[str, Path]]:
    """`N/model.onnx` for each number N, or else the folder's own `model.onnx` under no number."""
    numbered = [child for child in _children(folder) if child.name.isascii() and child.name.isdigit()]
    found = [
        (str(int(child.name)), child / "model.onnx") for child in numbered if (child / "model.onnx").exists()
    ]
    return found or [("", path) for path in [folder / "model.onnx"] if path.exists()]
