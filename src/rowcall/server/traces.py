"""A span for each request, sent by OpenTelemetry's SDK as the standard variables say."""

import logging
import os
from time import monotonic, time_ns
from typing import Any

from rowcall.errors import MissingExtra, needs_extra
from rowcall.server.access_log import Entry

log = logging.getLogger("rowcall")

_EXPORTERS = {"otlp": "http/protobuf", "otlp_proto_http": "http/protobuf", "otlp_proto_grpc": "grpc"}


class Traces:
    """It has a provider of its own, so a model's code may set the global one."""

    def __init__(self, protocol: str) -> None:
        with needs_extra("traces", "sending traces"):
            from opentelemetry import propagate, trace
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

        if protocol not in _EXPORTERS.values():
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL: expected http/protobuf or grpc, got {protocol!r}")
        # The exporter's troubles belong in the log. The other messages quote a caller's malformed headers.
        own = logging.getLogger("opentelemetry")
        own.handlers, own.propagate = [logging.NullHandler()], False
        logging.getLogger("opentelemetry.exporter").handlers = list(log.handlers)
        resource = Resource.create({"service.name": "rowcall"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource)  # at exit, it sends the spans that are left
        provider.add_span_processor(BatchSpanProcessor(OverGrpc() if protocol == "grpc" else OverHttp()))
        self._tracer, self._propagator = provider.get_tracer("rowcall"), propagate.get_global_textmap()
        self._kind, self._error = trace.SpanKind.SERVER, trace.StatusCode.ERROR
        self._fields = {name.lower().encode(): name for name in self._propagator.fields}

    def record(self, entry: Entry, status: int) -> None:
        """A request that reaches no model, such as a probe's, is traced only if its caller traces it."""
        headers = entry.headers
        carrier = {
            name: headers[key].decode("latin-1") for key, name in self._fields.items() if key in headers
        }
        if not (entry.model or carrier):
            return
        protocol = {"rpc.system": "grpc"} if entry.method == "gRPC" else {"http.request.method": entry.method}
        facts: dict[str, Any] = {
            "url.path": entry.path,
            "http.response.status_code": status,
            "rowcall.model": entry.model or None,
            "rowcall.version": entry.version or None,
            "rowcall.request_id": entry.id or None,
            "rowcall.batch_size": entry.batch_rows,
            "rowcall.queue_seconds": entry.queue_seconds,
        }
        span = self._tracer.start_span(
            f"infer {entry.model}" if entry.model else entry.method,
            self._propagator.extract(carrier),
            self._kind,
            {name: value for name, value in (facts | protocol).items() if value is not None},
            start_time=time_ns() - round(1e9 * (monotonic() - entry.began)),
        )
        if status >= 500:
            span.set_status(self._error)
        span.end()


def traces_if_asked() -> Traces | None:
    """A cluster may set the variables for all its programs, so what cannot be followed stops no server."""
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _variable("ENDPOINT") else "")
    exporter = next((name for name in map(str.strip, names.split(",")) if name in _EXPORTERS), None)
    if exporter and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
        try:
            return Traces((exporter == "otlp" and _variable("PROTOCOL")) or _EXPORTERS[exporter])
        except (MissingExtra, ValueError) as error:  # as for a propagator that is not installed
            log.warning("no traces are sent: %s", error)
    return None


def _variable(name: str) -> str:
    value = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}"
    )
    return (value or "").strip()
