"""What a served folder holds: its models and their versions, and why anything else is not served.

Without `allow_code`, no model here runs code: anyone who can write to the folder could run theirs.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rowcall.backends import builtin
from rowcall.errors import ModelError
from rowcall.server.repository import triton_config
from rowcall.server.repository.source import Source
from rowcall.server.repository.sources.lister import Found, Lister, Place
from rowcall.server.repository.stamps import state_of

_ONNX = "model.onnx"
# Files that someone may expect to be served. Notes, data and external weights are passed over.
_OTHER_MODELS = (
    ".py .pt .pth .ckpt .pickle .h5 .keras .pb .tflite .plan .engine .gguf .safetensors .ubj .xgb .cbm"
)
_MLFLOW_PARTS = ("model", "data", "artifacts", "components", "code", "extra_files")
_CODE = (
    "runs code when it is loaded, so name it itself, or set allow_code = true for its source in rowcall.toml"
)
_PYTHON = "runs code when it is loaded, so it is served only if you name it, as in model.py:NAME"


class Folder(Lister):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._watched = [place.location]

    def read(self, served: Collection[str]) -> list[Found]:
        reader, folder = FolderReader(served, allow_code=self.place.allow_code), Path(self.place.location)
        found = reader.read(folder, self.name)
        # The files of a model that is served are watched by its slot.
        models = {each.source.location for each in found if not each.reason}
        seen = {str(path) for parent, children in reader.children.items() for path in (parent, *children)}
        seen |= {str(path) for each in found for path in (each.source.location, *each.source.labels)}
        self._watched, self.ignored_keys = sorted(seen - models), reader.ignored_keys
        return [replace(each, source=replace(each.source, folder=folder)) for each in found]

    def state(self) -> object:
        return list(map(state_of, self._watched))


def lister_for(place: Place) -> Folder | None:
    return None if is_one_model(Path(place.location), place.location, place) else Folder(place)


def is_one_model(folder: Path, shown: str, place: Place) -> bool:
    """An MLmodel file that was put among served models must not get their permission to run its code."""
    if (folder / "MLmodel").is_file() and not place.allow_code:
        found = FolderReader((), allow_code=False).read(folder, None)
        tops = {Path(each.source.location).relative_to(folder).parts[0] for each in found if not each.reason}
        if others := sorted(top for top in tops if top.partition(".")[0] not in _MLFLOW_PARTS):
            raise ModelError(
                f"{shown} holds an MLmodel file, which runs code, beside the model {others[0]!r}. Move one "
                "of them, or set allow_code = true for this source to serve it as an MLflow model"
            )
    return builtin.backend_for(folder) is not None


class FolderReader:
    """For one reading. A half-written file at one of the `served` locations still counts as a model."""

    def __init__(self, served: Collection[str], *, allow_code: bool) -> None:
        self._served, self._allow_code = served, allow_code
        self.ignored_keys: dict[str, frozenset[str]] = {}  # of each model's config.pbtxt
        self.children: dict[Path, list[Path]] = {}  # of each folder that was read

    def read(self, folder: Path, name: str | None) -> list[Found]:
        """A folder is one model if the operator gave it a name, or if it holds versions or their settings."""
        if not (name or (folder / triton_config.FILE).is_file() or self._holds_versions(folder)):
            return [each for child in self._children(folder) for each in self._child(child)]
        versions = self._versions(folder, name or folder.resolve().name)
        beside = f"is not in a numbered folder, and {folder} is served as one model"
        return versions + [_skipped(c.name, "1", c, beside) for c in self._other_models(folder, versions)]

    def _other_models(self, folder: Path, versions: list[Found]) -> list[Path]:
        paths = [Path(each.source.location) for each in versions]
        known = {*paths, *(parent for path in paths for parent in path.parents)}
        return [c for c in self._children(folder) if c not in known and self._is_or_holds_model(c)]

    def _child(self, path: Path) -> list[Found]:
        name = path.stem if path.is_file() else path.name
        if self._is_model(path):
            return [Found("1", self._source(name, path))]
        if path.is_dir():
            versions = self._versions(path, name)
            others = filter(Path.is_dir, self._other_models(path, versions)) if self._numbered(path) else ()
            misnamed = "is no version, since its name is not a number"
            return versions + [_skipped(f"{name}/{c.name}", "1", c, misnamed) for c in others]
        return [_skipped(name, "1", path, self._why_not(path))] if self._looks_like_model(path) else []

    def _versions(self, folder: Path, name: str) -> list[Found]:
        if not (folder / triton_config.FILE).is_file():
            return list(self._laid_out(folder, name, None))
        try:
            config = triton_config.read(folder)
        except ModelError as error:
            return [replace(each, reason=str(error)) for each in self._laid_out(folder, name, None)]
        self.ignored_keys[name] = config.ignored
        found = list(self._laid_out(folder, name, config.filename, as_triton=True))
        chosen = config.chosen([int(each.version) for each in found if not each.reason])
        policy = f"the version_policy of {folder / triton_config.FILE}"
        absent = set(chosen) - {int(each.version) for each in found if each.source.name == name}
        return [
            Found(
                each.version,
                replace(each.source, tensors=config.tensors, labels=config.labels),
                each.reason or ("" if int(each.version) in chosen else f"{policy} leaves it out"),
            )
            for each in found
        ] + [_skipped(name, str(n), folder / str(n), f"is absent, though {policy} names it") for n in absent]

    def _laid_out(
        self, folder: Path, name: str, filename: str | None, *, as_triton: bool = False
    ) -> Iterator[Found]:
        """One for each numbered folder, and one for a model that lies in no such folder."""
        numbered = self._numbered(folder)
        for child in numbered:
            if as_triton and child.name != str(int(child.name)):
                yield _skipped(f"{name}/{child.name}", "1", child, "has a leading zero, so Triton ignores it")
            else:
                yield self._version(child, name, str(int(child.name)), filename)
        lone = [
            c for c in self._children(folder) if c.name == _ONNX or (c.stem == "model" and self._is_model(c))
        ]
        if lone and self._holds_versions(folder):
            yield from (_skipped(f"{name}/{c.name}", "1", c, "lies beside numbered versions") for c in lone)
        elif lone:
            yield self._version(folder, name, "1", None)
        elif not numbered:
            yield _skipped(name, "1", folder, self._why_not(folder))

    def _version(self, folder: Path, name: str, version: str, filename: str | None) -> Found:
        path = folder / (filename or _ONNX)
        self._children(folder)  # so that it is watched
        if not filename and not path.exists():
            models = self._models_in(folder)
            if len(models) > 1:
                return _skipped(name, version, folder, f"holds several models: {_names(models)}")
            path = models[0] if models else folder
        if path.name.endswith(".onnx") and (path / _ONNX).is_file() and not self._is_model(path):
            path /= _ONNX  # Triton's layout for a graph with external weights
        if not self._is_model(path):
            return _skipped(name, version, path, self._why_not(path))
        return Found(version, self._source(name, path))

    def _source(self, name: str, path: Path) -> Source:
        return Source(name, str(path), allow_code=self._allow_code)

    def _models_in(self, folder: Path) -> list[Path]:
        """The folder itself, or else its files named model.*, or if there are none, its other files."""
        if builtin.backend_for(folder):
            return [folder] if self._is_model(folder) else []
        if (folder / "model.py").exists():  # what lies beside it is only a part of that model
            return []
        children = self._children(folder)
        return list(
            filter(self._is_model, [child for child in children if child.stem == "model"] or children)
        )

    def _holds_versions(self, folder: Path) -> bool:
        return any((child / _ONNX).exists() or self._models_in(child) for child in self._numbered(folder))

    def _is_or_holds_model(self, path: Path) -> bool:
        if path.is_dir():
            return bool(self._models_in(path)) or self._holds_versions(path)
        return self._looks_like_model(path)

    def _is_model(self, path: Path) -> bool:
        known = builtin.backend_for(path) or str(path) in self._served
        return bool(known) and os.path.exists(path) and (self._allow_code or not may_run_code(path))

    def _looks_like_model(self, file: Path) -> bool:
        return file.suffix.lower() in _OTHER_MODELS.split() or builtin.backend_for(file) is not None

    def _children(self, folder: Path) -> list[Path]:
        if folder not in self.children:
            self.children[folder] = []
            with suppress(OSError):
                names = sorted(
                    name for name in os.listdir(folder) if not name.startswith((".", "__pycache__"))
                )
                self.children[folder] = [folder / name for name in names]
        return self.children[folder]

    def _numbered(self, folder: Path) -> list[Path]:
        return [c for c in self._children(folder) if c.name.isascii() and c.name.isdigit() and c.is_dir()]

    def _why_not(self, path: Path) -> str:
        if not os.path.exists(path):
            return "is absent"
        if may_run_code(path) or path.suffix == ".py":
            return _PYTHON if path.suffix == ".py" else _CODE
        if not path.is_dir():
            return "is in no format that rowcall runs"
        children = self._children(path)
        if code := [child for child in children if may_run_code(child) or child.name == "model.py"]:
            return f"holds {code[0].name}, which {self._why_not(code[0])}"
        return (
            f"holds no model that rowcall runs, in a numbered folder or as model.*: it has {_names(children)}"
        )


def may_run_code(path: Path) -> bool:
    """A file's content may change after it was looked at, so a pickle's suffix counts whatever it holds."""
    if path.is_dir():
        return builtin.runs_code(path)
    return any(backend.runs_code and backend.recognises(path) for backend in builtin.all_backends())


def _skipped(name: str, version: str, path: Path, predicate: str) -> Found:
    return Found(version, Source(name, str(path)), f"{path} {predicate}")


def _names(paths: list[Path]) -> str:
    return ", ".join([*(path.name for path in paths[:5]), *["..."] * (len(paths) > 5)]) or "no files"
