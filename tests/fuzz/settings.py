"""The files that configure a server. They are read again while it runs, so any text must be harmless."""

import tempfile
from contextlib import suppress
from pathlib import Path

from rowcall import RowcallError
from rowcall.server.repository import triton_config
from rowcall.server.repository.config_file import read_config_file


def config_pbtxt(data):
    with tempfile.TemporaryDirectory() as folder, suppress(RowcallError):
        Path(folder, triton_config.FILE).write_bytes(data)
        Path(folder, "labels").write_text("a\nb\n")
        triton_config.read(Path(folder)).chosen([1, 2])


def config_pbtxts():
    return [
        b'max_batch_size: 8 input [{ name: "x" dims: [2, -1] reshape: { shape: [-1, 2] } }]',
        b'output { name: "y" label_filename: "labels" } default_model_filename: "m.onnx"',
        b"version_policy: { specific: { versions: [1, 3] } } # note",
        b"version_policy { latest < num_versions: 2 > }",
    ]


def rowcall_toml(data):
    with tempfile.TemporaryDirectory() as folder, suppress(RowcallError):
        (path := Path(folder, "rowcall.toml")).write_bytes(data)
        read_config_file(path)


def rowcall_tomls():
    tensors = b'[{ name = "x", dtype = "float32", shape = [-1] }]'
    return [
        b'[models.a]\nsource = "~/a.onnx"\ncache = "c"\ncache_size = "2GiB"\nplace = { 0 = "cpu" }',
        b'[models.a]\noutputs = "y"\nimage_size = "8x8"\ncanary = { version = 8, share = 0.1 }',
        b"[models.a]\nsignature = { inputs = %b, outputs = %b }" % (tensors, tensors),
        b"[models.a]\nsignature = { inputs = %b, outputs = [] }" % tensors.replace(b"float32", b","),
        b'[models.a]\nsource = "~no such user/a.onnx"',
    ]
