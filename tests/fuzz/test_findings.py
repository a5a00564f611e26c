"""What fuzzing has found, each with the rest of its kind."""

import json

import numpy as np
import pytest

from rowcall import InvalidInput, ModelError
from rowcall.backends.boosters.lightgbm import LightGBM
from rowcall.backends.boosters.xgboost import XGBoost
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.graphpipe.flatbuffers import FlatTable, FlatVector, build
from rowcall.wire.oip.grpc_messages import MESSAGES
from tests.fuzz.messages import GRAPHPIPE, GRPC, HTTP, MODEL
from tests.fuzz.trees import sound_files


def readers_of_an_empty_tensor(shape, datatype):
    tensor = {"name": "x", "datatype": datatype, "shape": shape}
    as_json, binary = (
        json.dumps({"inputs": [tensor | rest]}).encode()
        for rest in ({"data": []}, {"parameters": {"binary_data_size": 0}})
    )
    typed, raw = (
        MESSAGES["ModelInferRequest"](inputs=[tensor], raw_input_contents=raw) for raw in ([], [b""])
    )
    table = FlatTable([12 if datatype == "BYTES" else 10, FlatVector(np.array(shape).tobytes(), 8)])
    request = build(FlatTable([1, FlatTable([None, ["x"], [table]])]))[0]
    for codec, body in [(HTTP, as_json), (HTTP, binary), (GRPC, typed), (GRPC, raw), (GRAPHPIPE, request)]:
        yield lambda codec=codec, body=body: codec.decode(body, None, MODEL).inputs["x"]
    yield lambda: graphpipe.decode_response(build(FlatTable([[table]]))[0])[0][0]


@pytest.mark.parametrize("datatype", ["FP32", "BYTES"])
def test_a_few_bytes_cannot_claim_a_huge_empty_tensor(datatype):
    for shape in ([42, 330, 6402, 0], [0, 2**33], [2**61, 0, 2**61]):
        for read in readers_of_an_empty_tensor(shape, datatype):
            with pytest.raises(InvalidInput, match="got an axis of 0"):
                read()
    for shape in ([0, 3, 2048, 2048], [1000, 0]):
        assert [list(read().shape) for read in readers_of_an_empty_tensor(shape, datatype)] == [shape] * 6


def test_an_xgboost_tree_with_vectors_in_its_leaves_cannot_lack_an_array():
    sound = sound_files("xgboost")[2]
    damaged = [sound.replace(b'"size_leaf_vector":"3"', b'"size_leaf_vector":"2"')]
    for key in (b'"leaf_weights":', b'"loss_changes":', b'"sum_hessian":'):
        damaged += [sound.replace(key, b'"other":'), sound.replace(key, key + b'[],"other":')]
    for data in damaged:
        with pytest.raises(ModelError, match="tree 0 is damaged"):
            XGBoost(data, "m.json")


@pytest.mark.parametrize("byte", [b"\0", b"\r"])
def test_lightgbm_cannot_be_made_to_read_other_lines_than_were_checked(byte):
    with pytest.raises(ModelError, match="its text is damaged"):
        LightGBM(sound_files("lightgbm")[0].replace(b"[bagging_", b"[bagg" + byte, 1), "m.txt")


def test_an_xgboost_leaf_cannot_claim_categories_that_its_tree_does_not_list():
    document = json.loads(sound_files("xgboost")[0])
    document["learner"]["gradient_booster"]["model"]["trees"][0]["split_type"][-1] = 1
    with pytest.raises(ModelError, match="tree 0 is damaged"):
        XGBoost(json.dumps(document).encode(), "m.json")
