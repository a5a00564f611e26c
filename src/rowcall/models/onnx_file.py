"""An ONNX file and its external weights, read once.

The fingerprint and the session come from the same bytes, and the runtime maps no file: overwriting a
model on disk cannot change the one that is loaded.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import DecodeError

from rowcall.errors import ModelError
from rowcall.models.onnx_graph import all_nodes, subgraphs

_INLINE_BELOW = 4096  # shape inference reads small constants before external ones are attached


@dataclass
class OnnxFile:
    proto: onnx.ModelProto
    weights: dict[str, bytes]  # the external files that `proto` still refers to
    digest: bytes
    size: int


def read(path: Path) -> OnnxFile:
    data = _contents(path)
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output:
        cause = (
            "a Git LFS pointer"
            if data.startswith(b"version https://git-lfs")
            else "cut short or another format"
        )
        raise ModelError(f"{path} is not an ONNX model: its {len(data):,} bytes are {cause}")

    files: dict[str, bytes] = {}
    referred = set()
    for tensor, top_level in _tensors(proto):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entry = {item.key: item.value for item in tensor.external_data}
        name = entry.get("location", "")
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ModelError(f"{path}: weight {tensor.name!r} lies outside the model's folder, in {name!r}")
        if name not in files:
            files[name] = _contents(path.parent / name)
        start = int(entry.get("offset", 0))
        stop = start + int(entry["length"]) if "length" in entry else len(files[name])
        if stop > len(files[name]):
            raise ModelError(
                f"{path.parent / name} is cut short: weight {tensor.name!r} ends at byte {stop:,}"
            )
        if top_level and stop - start >= _INLINE_BELOW:
            referred.add(name)
        else:  # the runtime takes only the main graph's weights from memory
            tensor.raw_data = files[name][start:stop]
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")

    parts = [data, *(files[name] for name in sorted(files))]
    digest = b"".join(hashlib.sha256(part).digest() for part in parts)
    return OnnxFile(proto, {name: files[name] for name in referred}, digest, sum(map(len, parts)))


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _tensors(proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Every stored tensor, and whether it is a weight of the main graph."""
    yield from ((tensor, True) for tensor in proto.graph.initializer)
    for sparse in proto.graph.sparse_initializer:
        yield from ((sparse.values, False), (sparse.indices, False))
    for node in all_nodes(proto):
        for attribute in node.attribute:
            yield from ((tensor, False) for tensor in (attribute.t, *attribute.tensors))
        for graph in subgraphs(node):
            yield from ((tensor, False) for tensor in graph.initializer)
