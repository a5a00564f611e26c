"""The file beside rowcall.toml that keeps a rollout's decisions through a restart."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from rowcall.errors import InvalidInput
from rowcall.file_modes import keep_access
from rowcall.server.rollout.policy import Decisions

FORMAT = 1


class _Head(msgspec.Struct):
    format: int


class _Document(_Head):
    models: dict[str, Decisions]


def path_beside(config_file: Path) -> Path:
    return config_file.absolute().with_suffix(".rollout.json")


def read(path: Path) -> dict[str, Decisions]:
    """A file that cannot be read is an error: without it, a version that was rolled back could answer."""
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if (found := msgspec.json.decode(text, type=_Head).format) != FORMAT:
            raise ValueError(f"expected format {FORMAT}, got {found}")
        return msgspec.json.decode(text, type=_Document).models
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InvalidInput(
            f"cannot read the rollout's decisions in {path}: {error}. "
            "Delete that file to start again from each default_version"
        ) from None


def write(path: Path, models: Mapping[str, Decisions]) -> None:
    """A crash leaves the old file or the new one. With no decision there is no file."""
    if not models:
        path.unlink(missing_ok=True)
        return
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            keep_access(path, draft)
            file.write(msgspec.json.format(msgspec.json.encode(_Document(FORMAT, dict(models)))) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
