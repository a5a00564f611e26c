"""Which of a folder's files are its data, where there are images or sounds among them."""

import logging
import posixpath
from collections.abc import Collection

from rowcall.data.formats import Format, format_of
from rowcall.errors import InvalidInput, Option, without_passwords
from rowcall.tensors import listed

log = logging.getLogger("rowcall")


def media_format(path: str) -> Format | None:
    format, compression = format_of(path)
    return format if format and format.row_column and not compression else None


def data_among(paths: Collection[str], format: Format | None, location: str) -> list[str]:
    """The images or the sounds, if there are any. Otherwise all the files."""
    media = {path: kind for path in paths if (kind := media_format(path))}
    # Cameras begin names with "_". Beside tables, such a file is a note, as any other with that mark is.
    marked = {path for path in media if posixpath.basename(path).startswith("_")}
    if format is None and (len(marked) < len(media) or len(marked) == len(paths) > 0):
        format, *others = dict.fromkeys(media.values())
        if others:
            either = Option("format", format.name), " or ", Option("format", others[0].name)
            raise InvalidInput(f"{location} holds both images and audio: choose with ", *either)
    if format is None or not format.row_column:
        return [path for path in paths if path not in marked]
    if not format.suffixes:
        return list(paths)
    if skipped := sorted(posixpath.basename(path) for path in paths if media.get(path) is not format):
        names = listed(skipped[:3]) + f" and {len(skipped) - 3:,} more" * (len(skipped) > 3)
        notice = "%s: reading the %s, and skipping %s. To read a table that lists them, name it and give %s"
        log.warning(notice, without_passwords(location), format.name, names, Option("path_column", "COLUMN"))
    return [path for path, kind in media.items() if kind is format]
