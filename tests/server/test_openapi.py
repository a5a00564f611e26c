"""/openapi.json, held by a validator, and against the server by schemathesis."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings

import rowcall
from tests.serving import get

FEW = settings(phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def mixed():
    example = {"count": np.int8([1]), "flag": [True], "image": np.ones((1, 2, 2), "f4"), "text": ["a"]}
    return rowcall.load(lambda inputs: inputs, example=example, independence="independent")


@pytest.mark.slow
def test_the_description_is_valid_and_has_each_models_fields(serve, churn, digits):
    from openapi_spec_validator import validate

    several = serve([f"a-b={digits.path}", f"a.b={digits.path}"], access={"api_key": "k"}).connect()
    validate(document := several.ask(get("/openapi.json", "Authorization: Bearer k")).json)
    assert {"/models/a-b/predict", "/v1/models/a.b:predict", "/v2/models/{name}/infer"} < set(
        document["paths"]
    )
    assert "/invocations" not in document["paths"]
    assert ["security" in document["paths"][path]["get"] for path in ("/health", "/metrics")] == [False, True]
    validate(document := serve(churn.model).connect().ask(get("/openapi.json")).json)
    body = document["paths"]["/models/m/predict"]["post"]["requestBody"]["content"]["application/json"]
    fields = body["schema"]["anyOf"][0]["properties"]
    assert (fields["tenure"], fields["plan"]["examples"]) == ({"type": ["number", "null"]}, ["free", "pro"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "mixed"])
def test_the_server_agrees_with_it(serve, churn, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    import schemathesis
    from schemathesis.specs.openapi import checks

    server = serve(churn.model if kind == "table" else mixed())
    api = schemathesis.openapi.from_url(f"http://{server.address}/openapi.json")
    conformance = [checks.content_type_conformance, checks.response_schema_conformance]
    own = {"/models/m/predict", "/v1/models/m:predict", "/invocations"}

    def hold(operation):
        @settings(FEW, max_examples=15 if operation.path in own else 4)
        @given(operation.as_strategy())
        def check(case):
            if operation.path in own:
                case.body = json.loads(json.dumps(case.body), parse_int=moderate, parse_float=moderate)
            response = case.call_and_validate(checks=conformance)
            assert response.status_code == 200 if operation.path in own else response.status_code < 500, (
                response.text
            )

        check()

    operations = [result.ok() for result in api.get_all_operations()]
    assert own < {operation.path for operation in operations}
    for operation in operations:
        if operation.path in own or kind == "table":
            hold(operation)


def moderate(text):
    """JSON Schema cannot say that an integer must be exact as a float, nor that a model may overflow."""
    return number if abs(number := json.loads(text)) < 2**53 else 0
