"""Spans, as a collector on loopback gets them."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from rowcall.server.access_log import AccessLog
from rowcall.server.traces import traces_if_asked
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.oip.grpc_codec import encode_request
from tests.doubles import Scaler, rows
from tests.graphs import save, times
from tests.http2 import INFER, STREAM
from tests.serving import Client, command, get, post, row, until


@pytest.fixture(params=["http/protobuf", "grpc"])
def collector(request):
    """The variables that lead to it, and the messages that it gets."""
    exports = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

        @staticmethod
        def Export(message, _):
            exports.extend(message.resource_spans)
            return otlp.ExportTraceServiceResponse()

    over_grpc, over_http = grpc.server(ThreadPoolExecutor(1)), HTTPServer(("127.0.0.1", 0), Handler)
    service.add_TraceServiceServicer_to_server(Handler, over_grpc)
    ports = {"grpc": over_grpc.add_insecure_port("127.0.0.1:0"), "http/protobuf": over_http.server_port}
    over_grpc.start()
    threading.Thread(target=over_http.serve_forever, args=[0.01]).start()
    endpoint = f"http://127.0.0.1:{ports[request.param]}"
    yield {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": request.param}, exports
    over_http.shutdown()
    over_http.server_close()
    over_grpc.stop(0)


def parent(trace, sampled=1):
    return f"00-{trace:032x}-00000000000000aa-0{sampled}"


def facts(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def test_each_request_is_a_span_in_its_callers_trace(collector, tmp_path):
    (variables, exports), model = collector, save(tmp_path, times(2), "m.onnx")
    env = os.environ | variables | {"OTEL_SERVICE_NAME": "scoring"}
    message = encode_request("m", "", {"x": rows(31337)}, []).SerializeToString()
    one_worker = "--workers", 1  # several would share a request's rows after a slow run
    with command(model, "--grpc-port", 0, *one_worker, env=env, stderr=subprocess.PIPE) as server:
        with closing(Client(server.port)) as client, grpc.insecure_channel(server.grpc_address) as channel:
            bodies = [
                (row(31337), "/v2/models/m/infer"),
                ([{"x": [31337, 1]}] * 3, "/models/m/predict"),
                (graphpipe.encode_request({"x": rows(31337)}, []), "/graphpipe/m"),
                ({"x": "31337"}, "/models/m/predict?top_k=31337"),
            ]
            for trace, (body, path) in enumerate(bodies, 1):
                client.ask(post(body, f"traceparent: {parent(trace)}", "tracestate: 31337", path=path))
            channel.unary_unary(INFER)(message, metadata=[("traceparent", parent(5))])
            list(channel.stream_stream(STREAM)(iter([message] * 2), metadata=[("traceparent", parent(6))]))
            client.send(post(row(31337), f"traceparent: {parent(7)}") * 20)  # these are joined
            assert {client.read().status for _ in range(20)} == {200}
            client.ask(post(row(1), f"traceparent: {parent(8, sampled=0)}"))
            client.ask(get("/health"))
            client.ask(post(row(1), "traceparent: 31337"))
        server.terminate()
        assert server.stderr.read() == ""
    assert {facts(each.resource)["service.name"] for each in exports} == {"scoring"}
    *spans, own = [span for each in exports for scope in each.scope_spans for span in scope.spans]
    assert [int.from_bytes(span.trace_id) for span in spans] == [1, 2, 3, 4, 5, 6, 6] + [7] * 20
    assert {span.parent_span_id[-1] for span in spans} == {0xAA} and not own.parent_span_id
    refused = facts(spans.pop(3))
    assert refused["http.response.status_code"] == 400 and "rowcall.batch_size" not in refused
    for span, each in zip(spans, map(facts, spans), strict=True):
        assert (span.name, each["rowcall.model"], each["rowcall.version"]) == ("infer m", "m", "1")
        assert (
            0 <= each["rowcall.queue_seconds"] <= (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
        )
    sizes = [facts(span)["rowcall.batch_size"] for span in spans]
    assert sizes[:4] == [1, 3, 1, 1] and max(sizes[6:]) > 3
    assert "31337" not in str(
        [refused, *[v for span in spans for v in facts(span).values() if type(v) is str]]
    )


@pytest.mark.parametrize("cached", [False, True])
def test_the_batch_is_the_one_that_ran_after_the_wait(serve, tmp_path, cached):
    entries, model = [], Scaler()
    log = AccessLog(None, trace=lambda entry, _: entries.append(entry))
    options = {"cache": tmp_path, "cache_namespace": "m"} if cached else {}
    server = serve(model, server={"access_log": log}, workers=1, independence="independent", **options)
    model.gate.clear()
    clients = [server.connect() for _ in range(4)]
    for number, client in enumerate(clients):
        client.send(post(row(number)))
        server.accepted(number + 1)
        until(lambda: server.dispatcher.pool.waiting_rows == number)  # noqa: B023
    model.gate.set()
    assert {client.read().status for client in clients} == {200}
    first, *later = sorted(entries, key=lambda entry: entry.began)
    assert first.batch_rows == 1 and all(entry.batch_rows for entry in later)
    assert later[0].queue_seconds >= later[2].began - later[1].began


def test_nothing_is_sent_unless_asked(monkeypatch):
    assert traces_if_asked() is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    for name, value in [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert traces_if_asked() is None


@pytest.mark.parametrize("setting", ["OTEL_PROPAGATORS=absent", "OTEL_EXPORTER_OTLP_PROTOCOL=http/json"])
def test_a_clusters_setting_that_cannot_be_followed_stops_no_server(setting, tmp_path):
    name, _, value = setting.partition("=")
    env = os.environ | {"OTEL_TRACES_EXPORTER": "console, otlp", name: value}
    env["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://127.0.0.1:1"
    with command(save(tmp_path, times(2), "m.onnx"), env=env, stderr=subprocess.PIPE) as server:
        server.terminate()
        assert "no traces are sent" in (notice := server.stderr.read()) and value in notice
