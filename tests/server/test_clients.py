"""The stock tritonclient, unchanged."""

import asyncio

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import rowcall
from tests.doubles import Scaler, rows
from tests.graphs import save, times


def tensor(name, array, binary=True):
    result = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    result.set_data_from_numpy(array, binary_data=binary)
    return result


def test_health_and_metadata(serve, digits):
    with triton.InferenceServerClient(serve(digits.path).address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert [client.is_model_ready(*a) for a in (["m"], ["m", "1"], ["m", "2"], ["x"])] == [1, 1, 0, 0]
        assert client.get_server_metadata()["extensions"][0] == "binary_tensor_data"
        metadata = client.get_model_metadata("m")
    assert metadata["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1, 64]}]
    assert [output["shape"] for output in metadata["outputs"]] == [[-1], [-1, 10]]
    assert metadata["classes"] == list(range(10))


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_the_example_in_each_encoding(serve, digits, binary_in, binary_out):
    wanted = [triton.InferRequestedOutput("output_probability", binary_data=binary_out)]
    with triton.InferenceServerClient(serve(digits.path).address) as client:
        for count in (450, 1, 3, 0):
            inputs = [tensor("X", digits.rows[:count], binary_in)]
            result = client.infer("m", inputs, outputs=wanted, request_id="é1")
            np.testing.assert_allclose(
                result.as_numpy("output_probability"), digits.probabilities[:count], atol=1e-5
            )
            assert (result.as_numpy("output_label"), result.get_response()["id"]) == (None, "é1")


@pytest.mark.parametrize("binary", [True, False])
def test_every_type_comes_back_as_it_went(serve, binary):
    arrays = {"bool": np.array([True, False, True]), "text": np.array(["é".encode(), b"", b"NaN\0]"], object)}
    for kind in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"):
        arrays[kind] = np.array([np.iinfo(kind).min, 1, np.iinfo(kind).max], kind)
    for kind in ("float16", "float32", "float64"):
        arrays[f"a/{kind}:0"] = np.array([[np.nan, np.inf], [-np.inf, -0.0], [0.1, np.finfo(kind).max]], kind)
    server = serve(rowcall.load(lambda inputs: inputs, example=arrays))
    with triton.InferenceServerClient(server.address) as client:
        wanted = [triton.InferRequestedOutput(name, binary_data=binary) for name in arrays]
        result = client.infer("m", [tensor(name, a, binary) for name, a in arrays.items()], outputs=wanted)
    texts = [t if binary else t.encode() for t in result.as_numpy("text")]
    assert texts == arrays.pop("text").tolist()
    for name, array in arrays.items():
        assert (result.as_numpy(name).dtype, result.as_numpy(name).tobytes()) == (
            array.dtype,
            array.tobytes(),
        )


def test_many_asyncio_callers_share_batches_and_get_their_own_rows(serve, digits):
    server = serve(digits.path)

    async def main():
        async with triton_aio.InferenceServerClient(server.address) as client:
            calls = [
                client.infer(
                    "m", [tensor("X", digits.rows[n : n + 1], n % 3 > 0)], request_id=str(n) * (n % 2)
                )
                for n in range(450)
            ]
            return await asyncio.gather(*calls)

    results = asyncio.run(main())
    scores = np.concatenate([result.as_numpy("output_probability") for result in results])
    np.testing.assert_allclose(scores, digits.probabilities, atol=1e-5)
    assert [r.get_response().get("id", "") for r in results] == [str(n) * (n % 2) for n in range(450)]
    server.accepted(450)  # joined requests are counted after their replies
    stats = server.dispatcher.counters.snapshot()
    assert stats.batches < stats.requests == stats.rows == 450


@pytest.mark.parametrize("binary", [True, False])
def test_large_tensors(serve, tmp_path, binary):
    x = np.random.default_rng(0).normal(size=(150_000, 2)).astype(np.float32)
    with triton.InferenceServerClient(serve(save(tmp_path, times(2))).address) as client:
        for _ in range(2):
            wanted = [triton.InferRequestedOutput("y", binary_data=binary)]
            np.testing.assert_array_equal(
                client.infer("m", [tensor("x", x, binary)], outputs=wanted).as_numpy("y"), 2 * x
            )


def test_errors_reach_the_client_with_their_text(serve):
    server = serve(model := Scaler(), limits={"max_body": 1 << 20})
    with triton.InferenceServerClient(server.address) as client:
        for name, inputs, status, text in [
            ("m", tensor("x", np.zeros(3, np.float32)), "400", "input 'x': expected shape [?, ?], got [3]"),
            ("m", tensor("q", rows(1)), "400", "expected the inputs 'x', got 'q'"),
            ("other", tensor("x", rows(1)), "404", "unknown model 'other': this server has 'm'"),
            ("m", tensor("x", rows(-1)), "500", "a poisoned row"),
            ("m", tensor("x", rows(1, width=5_000_000)), "413", "--max-body"),
        ]:
            with pytest.raises(InferenceServerException) as caught:
                client.infer(name, [inputs])
            assert (caught.value.status(), text in caught.value.message()) == (status, True)
        model.gate.clear()
        with pytest.raises(InferenceServerException, match=r"503.*timeout"):
            client.infer("m", [tensor("x", rows(1))], timeout=20_000)
