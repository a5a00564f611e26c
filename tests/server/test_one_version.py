"""A request is decoded, answered and labelled by one version, whenever a swap comes."""

import pytest

from rowcall.server import endpoint
from rowcall.wire.oip.http_codec import OipCodec
from tests.doubles import Scaler
from tests.graphs import save, times
from tests.serving import first_value, post, row, until

BEST_CLASS = post(row(1, outputs=[{"name": "y", "parameters": {"classification": 1}}]))


def classifier(factor, classes, **options):
    model = Scaler(factor, **options)
    model.classes = classes
    return model


def swap_after_first(monkeypatch, step, server, model):
    original, pending = getattr(OipCodec(), step), [model]

    def then_swap(_, *arguments):
        result = original(*arguments)
        if pending:
            server.dispatcher.swap(pending.pop())
        return result

    monkeypatch.setattr(OipCodec, step, then_swap)


def test_a_swap_during_the_run_does_not_change_the_class_names(serve):
    server = serve(old := classifier(2, ["old", "b"], held=True))
    (client := server.connect()).send(BEST_CLASS)
    old.wait_until_entered()
    server.dispatcher.swap(classifier(3, ["new", "b"]))
    old.gate.set()
    assert first_value(client.read()) == "2.000000:0:old"
    assert first_value(client.ask(BEST_CLASS)) == "3.000000:0:new"


@pytest.mark.parametrize("protocol", ["http", "graphpipe"])
def test_a_proxy_labels_each_answer_with_the_model_that_gave_it(serve, monkeypatch, protocol):
    upstream = serve(classifier(2, ["2", "b"]))
    proxy = serve(upstream.urls[protocol])
    client, encode = proxy.connect(), endpoint._encode

    def swap_both_then_encode(call, handle, *more):
        upstream.dispatcher.swap(classifier(9, ["9", "b"]))
        proxy.dispatcher.follow(proxy.dispatcher.pool.version.model)
        return encode(call, handle, *more)

    upstream.dispatcher.swap(classifier(3, ["3", "b"]))
    assert first_value(client.ask(BEST_CLASS)) == "3.000000:0:3"
    monkeypatch.setattr(endpoint, "_encode", lambda *a: (swap_both_then_encode if a[2].top else encode)(*a))
    assert first_value(client.ask(BEST_CLASS)) == "3.000000:0:3"


@pytest.mark.parametrize("cached", [False, True])
def test_a_request_starts_over_if_its_version_is_retired_before_it_is_queued(
    serve, monkeypatch, tmp_path, cached
):
    old, new = classifier(2, ["old", "b"]), classifier(3, ["new", "b"])
    old.fingerprint, new.fingerprint = "old", "new"
    server = serve(old, cache=tmp_path if cached else None)
    swap_after_first(monkeypatch, "decode", server, new)
    assert first_value(server.connect().ask(BEST_CLASS)) == "3.000000:0:new"


def test_joined_requests_start_over_too(serve, monkeypatch, tmp_path):
    server = serve(save(tmp_path, times(2)))
    client = server.connect()
    until(lambda: client.ask(post(row(1))) and server.dispatcher.pool.version.cheap_rows)
    swap_after_first(monkeypatch, "match", server, save(tmp_path, times(3), "new.onnx"))
    client.send(post(row(1)) + post(row(2)))
    assert [first_value(client.read()) for _ in range(2)] == [3, 6]
