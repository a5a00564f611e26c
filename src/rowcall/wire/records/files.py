"""A file as a request's whole body, or several in a multipart form. Each is one record."""

import re
from email.message import Message
from typing import Any

from rowcall.errors import InvalidInput, WrongInputs
from rowcall.tensors import Signature, listed
from rowcall.tensors.methods import method_that
from rowcall.wire.codec import Body, ModelInfo
from rowcall.wire.records.codec import ONE_RECORD, RECORDS, Envelope, RecordsCodec

MAX_FILES = 1024

_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:[\[{]|\Z)")
_MAX_HEAD = 8192  # of a part


def is_json(body: Body) -> bool:
    """The body decides, since curl calls every body a form. No image or sound starts as a record does."""
    return _JSON.match(body) is not None


def takes_a_file(signature: Signature) -> bool:
    return [(spec.dtype.kind, spec.shape) for spec in signature.inputs] == [("S", (None,))]


class FileCodec(RecordsCodec):
    def __init__(self, content_type: str, *options: Any) -> None:
        super().__init__(*options)
        self._header = Message()
        self._header["Content-Type"] = content_type

    def match(self, *_: Any) -> None:
        return None

    def read(self, body: Body, model: ModelInfo) -> tuple[str, list[Any], Envelope]:
        if is_json(body):  # it was compressed
            return super().read(body, model)
        signatures = model.choices
        if (method := method_that(signatures, takes_a_file)) is None:
            inputs = listed(spec.name for spec in next(iter(signatures.values())).inputs[:20])
            raise WrongInputs(
                f"expected UTF-8 JSON, as a record of {inputs} or a list of them, got {bytes(body[:16])!r}"
            )
        name = signatures[method].inputs[0].name
        if self._header.get_content_type() != "multipart/form-data":
            return method, [{name: bytes(body)}], ONE_RECORD
        files = _files_in(bytes(body), self._header.get_boundary(), name)
        return method, [{name: file} for file in files], ONE_RECORD if len(files) == 1 else RECORDS


def _files_in(body: bytes, boundary: str | None, input_name: str) -> list[bytes]:
    """The parts of a form, as RFC 7578 lays them out."""
    if not boundary:
        raise InvalidInput("expected a boundary in the Content-Type of a multipart body")
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode("latin-1", "replace"), MAX_FILES + 1)
    if len(parts) < 2 or not parts.pop().startswith(b"--"):
        raise InvalidInput(f"expected a multipart body of 1 to {MAX_FILES:,} files, then its last boundary")
    files = []
    for part in parts:
        end = part.find(b"\r\n\r\n", 0, _MAX_HEAD)
        head = part[: max(end, 0)].decode("latin-1")
        field = re.search(r'(?i);\s*name="?([^";\r]*)', head)
        if not field or not (field[1] == input_name or re.search(r"(?i);\s*filename\*?=", head)):
            came = f"the field {field[1]!r:.40}" if field else "a part with no name"
            raise InvalidInput(f"expected only files in the form, got {came}: options go in the URL")
        files.append(part[end + 4 :])
    return files
