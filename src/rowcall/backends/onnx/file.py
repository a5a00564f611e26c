"""An ONNX file and its external weights, read once.

The fingerprint and the session come from the same bytes, and the runtime maps no file: overwriting a
model on disk cannot change the one that is loaded.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import onnx
from google.protobuf.message import DecodeError

from rowcall.backends.onnx.graph import all_nodes, subgraphs
from rowcall.backends.onnx.session import ort_as_onnx
from rowcall.backends.other_kinds import other_kind
from rowcall.errors import ModelError
from rowcall.models.model_files import ModelFiles

_ORT_FORMAT = b"ORTM"
_INLINE_BELOW = 4096  # shape inference reads small constants before external ones are attached


@dataclass
class OnnxFile:
    proto: onnx.ModelProto
    weights: dict[str, bytes]  # the external files that `proto` still refers to
    digest: bytes
    size: int


def read(source: ModelFiles) -> OnnxFile:
    path = source.path
    data = source.read(path.name)
    try:
        proto = onnx.load_model_from_string(ort_as_onnx(path, data) if data[4:8] == _ORT_FORMAT else data)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output:
        if path.suffix.lower() not in (".onnx", ".ort"):
            raise ModelError(other_kind(path) or f"{path} is not a model of any kind that rowcall runs")
        is_pointer = data.startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer" if is_pointer else "cut short or another format"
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
            files[name] = source.read(name)
        if not all(entry.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise ModelError(f"{path}: weight {tensor.name!r} has a bad offset or length: {entry}")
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

    source.release()
    digest = b"".join(map(source.digest, [path.name, *sorted(files)]))
    size = len(data) + sum(map(len, files.values()))
    return OnnxFile(proto, {name: files[name] for name in referred}, digest, size)


def _tensors(proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Every stored tensor, and whether it is a weight of the main graph."""
    yield from ((tensor, True) for tensor in proto.graph.initializer)
    sparse = list(proto.graph.sparse_initializer)
    for node in all_nodes(proto):
        for attribute in node.attribute:
            yield from ((tensor, False) for tensor in (attribute.t, *attribute.tensors))
            if attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
        for graph in subgraphs(node):
            yield from ((tensor, False) for tensor in graph.initializer)
            sparse.extend(graph.sparse_initializer)
    yield from ((part, False) for tensor in sparse for part in (tensor.values, tensor.indices))
