"""Every kind of model in the engine, a swap, the cache, the server and a file job; tests/spark has Spark."""

import gc
import weakref

import numpy as np
import pyarrow.parquet as pq
import pytest
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

import rowcall
from tests.backends import KINDS, program
from tests.serving import Running, until


@pytest.fixture(scope="module", params=KINDS, ids=lambda kind: kind.__name__)
def versions(request, tmp_path_factory):
    return [request.param(tmp_path_factory.mktemp("model"), seed) for seed in (0, 1)]


@pytest.fixture
def case(versions):
    return versions[0]


def test_single_rows_a_bad_request_and_a_swap(versions):
    first, second = versions
    with pytest.raises(AssertionError):
        first.check(second.expected)
    with rowcall.Engine(first.source, cache=rowcall.Cache(), **first.options) as engine:
        futures = [engine.submit(first.request([row])) for row in range(len(first.rows))]
        with pytest.raises(rowcall.InvalidInput):
            engine.predict(np.zeros((1, 2, 3)))
        engine.swap(second.source)
        first.check([future.result()[first.output][0] for future in futures])
        second.check(engine.predict(second.request())[second.output])
        assert engine.predict(second.request(slice(0)))[second.output].shape == second.expected[:0].shape


def test_the_cache_outlives_the_engine(case, tmp_path):
    fingerprint = rowcall.load(case.source).fingerprint
    cache = rowcall.Cache(tmp_path, namespace=None if fingerprint else "mine")
    for rows, hits in ((slice(30), 0), (slice(None, None, -1), 30)):
        with rowcall.Engine(case.source, cache=cache, **case.options) as engine:
            case.check(engine.predict(case.request(rows))[case.output], rows)
            assert engine.stats().cache_hits == hits


def test_the_server(case):
    server = Running(case.source, **case.options)
    try:
        with triton.InferenceServerClient(server.address) as client:
            if case.names:
                inputs = case.request()
            else:
                (spec,) = client.get_model_metadata("m")["inputs"]
                inputs = {spec["name"]: case.rows.astype(float) if spec["datatype"] == "FP64" else case.rows}
            for binary in (True,) if "image" in inputs else (True, False):  # JSON cannot hold a file
                tensors = [
                    triton.InferInput(
                        name, list(rows.shape), np_to_triton_dtype(rows.dtype)
                    ).set_data_from_numpy(rows, binary_data=binary)
                    for name, rows in inputs.items()
                ]
                case.check(client.infer("m", tensors).as_numpy(case.output))
    finally:
        server.stop()


def test_unloading_frees_a_model_that_was_there_at_the_start(case):
    server = Running(case.source, **case.options)
    try:
        gc.collect()
        gc.freeze()  # both as `rowcall serve` does
        model = weakref.ref(server.dispatcher.pool.version.model)
        server.repository.unload("m")
        until(lambda: model() is None or model() is case.source)
    finally:
        server.stop()


def test_closing_a_program_frees_its_weights_without_the_collector(tmp_path):
    model = rowcall.load(program(tmp_path, 0).source)
    gc.freeze()
    weights = [weakref.ref(weight) for weight in model._module.parameters()]
    model.close()
    assert [weight() for weight in weights] == [None] * 4


def test_a_file_job(case, tmp_path):
    pq.write_table(case.table, tmp_path / "in.parquet")
    rowcall.predict(
        case.source, tmp_path / "in.parquet", to=tmp_path / "out.parquet", inputs=case.columns, **case.options
    )
    case.check(pq.read_table(tmp_path / "out.parquet")[case.output].to_pylist())
