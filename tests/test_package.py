import os
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import rowcall

ROOT = Path(__file__).parent.parent


def test_the_public_names():
    assert set(rowcall.__all__) == {
        *("Engine", "Model", "Signature", "TensorSpec", "Traits", "load"),
        *("RowcallError", "InvalidInput", "ModelError", "Overloaded", "DeadlineExceeded", "EngineClosed"),
        *("Cache", "Metric", "Report", "compare", "evaluate", "joint", "optimize", "predict", "split"),
    }
    assert all(getattr(rowcall, name).__name__ == name for name in rowcall.__all__)
    assert set(rowcall.graph.__all__) == {"Device", "cut", "mark_edges", "place", "placement", "unmark_edges"}


def test_importing_turns_telemetry_off_and_loads_nothing_heavy():
    code = (
        "import os, sys, rowcall.cli;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'numpy', 'onnxruntime', 'pyarrow'} & set(sys.modules))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"1 set()\n"


def test_no_files_import_each_other():
    """Imports inside a function or under TYPE_CHECKING count too. The package itself only lists names."""
    graph = grimp.build_graph("rowcall", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules - {"rowcall"}}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_nothing_of_rowcall_is_reached_by_a_string():
    """That would hide an import. A table of lazy imports names only modules of its own package."""
    sources = {path: path.read_text() for path in (ROOT / "src/rowcall").rglob("*.py")}
    classes = {name for text in sources.values() for name in re.findall(r"^class (\w+)", text, re.MULTILINE)}
    for path, text in sources.items():
        assert not re.findall(r'(?:instance|resolve_name)\(\s*f?"rowcall.*', text), path
        assert classes.isdisjoint(re.findall(r'\)\.__name__ [=!]= "(\w+)"', text)), path


@pytest.mark.slow
def test_the_demo_gives_reasons_and_the_answers_of_xgboost(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True, cwd=tmp_path)
    assert '"reasons":[{"column":"dep_delay"' in output and re.search(r"in a probability +0\n", output)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("evaluate", "metric", "metrics"),
        ("compare", "treshold", "threshold"),
        ("predict", "delimeter", "delimiter"),
        ("load", "devices", "device"),
        ("Engine", "worker", "workers"),
        ("Cache", "maxbytes", "max_bytes"),
    ],
)
def test_a_misspelt_keyword_gets_the_nearest_name(name, typed, meant):
    with pytest.raises(TypeError, match=f"{name}.*{typed!r}. Did you mean {meant!r}"):
        getattr(rowcall, name)("m.onnx", **{typed: 1})


@pytest.mark.parametrize("name", ["predict", "evaluate", "Engine"])
def test_a_keyword_of_load_is_sent_there(name):
    with pytest.raises(TypeError, match=r"rowcall.load\(model, outputs=...\)"):
        getattr(rowcall, name)("m.onnx", outputs=["label"])


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://key:12/se/cret@bucket/icon@2x.png", "s3://bucket/icon@2x.png"),
        ("http://me:p@ssw0rd@host:80/a@b", "http://host:80/a@b"),
        ("abfs://account:12/KEY==@container", "abfs://container"),
        ("http://ann@example.com:a:12/b@host", "http://host"),
        ("hdfs://node:8020/img/icon@2x.png", None),
        ("hdfs://[::1]:8020/ann@example.com", None),
        ("models:/fraud@champion", None),
    ],
)
def test_a_message_leaves_out_a_password_and_nothing_else(uri, shown):
    assert str(rowcall.InvalidInput(f"cannot read {uri}: no")) == f"cannot read {shown or uri}: no"
