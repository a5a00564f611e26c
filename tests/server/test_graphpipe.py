"""The stock graphpipe client, unchanged."""

import numpy as np
import pytest
import requests
from graphpipe import convert, remote

import rowcall
from tests.doubles import Scaler, rows
from tests.serving import post


def test_inference_and_metadata(serve, digits):
    server = serve(digits.path)
    for url in (f"http://{server.address}", f"http://{server.address}/graphpipe/m"):
        for span in (slice(450), slice(1), slice(1, 2), slice(2, 3)):
            labels, scores = remote.execute_multi(url, [digits.rows[span]], None, None)
            np.testing.assert_array_equal(labels, digits.predicted[span])
            np.testing.assert_allclose(scores, digits.probabilities[span], atol=1e-5)
        names = ["output_probability", "output_label"]
        assert [a.shape for a in remote.execute_multi(url, [digits.rows[:2]], ["X"], names)] == [
            (2, 10),
            (2,),
        ]
        assert (remote.get_input_shapes(url), remote.get_output_names(url)) == ([[None, 64]], names[::-1])
        assert requests.get(url).json()["inputs"] == [
            {"name": "X", "description": "", "shape": [-1, 64], "type": 10}
        ]
    assert requests.get(f"http://{server.address}/").json()["status"] == "alive"  # as KServe's client asks
    for route in ("is_ready", "is_alive"):
        assert requests.get(f"http://{server.address}/control/{route}").text == "ok"
    assert requests.get(f"http://{server.address}/control/shutdown").status_code == 404


def test_every_type(serve):
    arrays = {
        kind: np.array([[1, 2], [3, 100]], kind)
        for kind in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")
    }
    arrays["text"] = np.array([[b"a\0b", b""], [b"\xff", b"c"]], object)
    url = f"http://{serve(rowcall.load(lambda inputs: inputs, example=arrays)).address}"
    answers = remote.execute_multi(url, list(arrays.values()), list(arrays), None)
    assert [a.tolist() for a in answers] == [a.tolist() for a in arrays.values()]
    assert [a.dtype for a in answers[:-1]] == list(arrays)[:-1]


def test_the_client_sees_the_message_of_a_bad_request(serve, digits):
    url = f"http://{serve([f'a={digits.path}', f'b={digits.path}']).address}"
    for path, config, message in [
        ("/graphpipe/a", None, r"input 'X': expected shape \[\?, 64\], got \[1, 2\]"),
        ("/graphpipe/c", None, "unknown model 'c'"),
        ("", None, "/graphpipe/NAME"),
    ]:
        with pytest.raises(Exception, match=message):
            remote.execute_multi(url + path, [rows(1)], None, None, config)
    with pytest.raises(Exception, match="expected no config"):
        remote.execute_multi(f"{url}/graphpipe/b", [digits.rows[:1]], None, None, "fast")


def test_config_reaches_the_model_and_parts_batches_and_the_cache(serve):
    class Configured(Scaler):
        takes_config = True

        def run(self, inputs, config=""):
            return {name: array * int(config or 1) for name, array in super().run(inputs).items()}

    server = serve(model := Configured(held=True), workers=1, cache=rowcall.Cache())
    client, asked = server.connect(), [(0, None), (1, "10"), (1, "100"), (2, "10"), (1, None), (1, "10")]
    for count, (value, config) in enumerate(asked, 1):
        client.send(
            post(
                bytes(convert.serialize_infer_request(convert.InferReq(config, [rows(value)], None, ["y"]))),
                path="/",
            )
        )
        server.accepted(count)
        if count == 1:
            model.wait_until_entered()
    model.gate.set()
    answers = [convert.deserialize_infer_response(client.read().body)[0][0][0, 0] for _ in asked]
    assert (answers, model.batches) == ([0, 20, 200, 40, 2, 20], [[0], [1, 2], [1], [1]])


def test_a_function_declares_its_config_by_a_parameter(serve):
    url = f"http://{serve(rowcall.load(lambda x, config: x * len(config), example=rows(1))).address}"
    for config in ("abc", "a", None):
        assert remote.execute_multi(url, [rows(1, 2)], None, None, config)[0][1, 0] == 2 * len(config or "")
