"""`rowcall serve`"""

import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from rowcall.cli.groups import ConfigFlags
from rowcall.cli.inspect import lines_of
from rowcall.cli.logs import log, log_as_json, log_through, log_warnings_once
from rowcall.cli.options import MODEL_HELP
from rowcall.errors import InvalidInput, Option
from rowcall.models.config import CacheOptions, EngineOptions, LoadOptions, ModelConfig, checked
from rowcall.models.option_values import size_in_bytes
from rowcall.server.limits import Limits
from rowcall.text import printable

_DEFAULT = Limits()
_CAPTURE_SIZE = "1GiB"


class ServeCommand(TyperCommand):
    """Each option may come from a variable: `--grpc-port` from ROWCALL_GRPC_PORT."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for name in ("ROWCALL_PORT", "ROWCALL_GRPC_PORT"):
            if os.environ.get(name, "").startswith("tcp://"):  # Kubernetes sets it for a service of that name
                del os.environ[name]
        ctx.auto_envvar_prefix = "ROWCALL"
        return super().parse_args(ctx, args)


def serve(
    *,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]MODEL...", envvar="ROWCALL_MODELS", help=f"{MODEL_HELP} Or a folder of models."
        ),
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option(
            "--config",
            envvar="ROWCALL_CONFIG",
            metavar="FILE",
            help="A rowcall.toml: models, each with its options.",
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    grpc_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Also serve gRPC there.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Swap a model in when its files change.")] = False,
    allow_load: Annotated[bool, typer.Option("--allow-load", help="Obey load and unload calls.")] = False,
    poll_interval: Annotated[
        float, typer.Option(min=0.1, help="Seconds between looks at a registry or a bucket, with --watch.")
    ] = 10.0,
    max_loaded: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Versions in memory. Others load when called.")
    ] = None,
    strict_readiness: Annotated[
        bool, typer.Option("--strict-readiness", help="Be ready only once every model has loaded.")
    ] = False,
    decisions: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where replicas share rollouts' decisions. [default: by the config]"
        ),
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Needed for all but health.")] = None,
    cors: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let its pages call from a browser. Repeat it for several."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A proxy's host name for this server. Repeat it for several."),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    log_format: Annotated[Literal["text", "json"], typer.Option(help="For standard error.")] = "text",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], typer.Option(help="The least to log.")
    ] = "info",
    access_log: Annotated[bool, typer.Option("--access-log", help="Log a line for each request.")] = False,
    capture: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write requests and answers there, as Parquet.")
    ] = None,
    capture_share: Annotated[float, typer.Option(metavar="SHARE", help="Of the requests, up to 1.")] = 1.0,
    capture_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that it holds.")
    ] = _CAPTURE_SIZE,
    config: Annotated[ModelConfig, ConfigFlags(LoadOptions, EngineOptions, CacheOptions)],
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request.")] = (
        f"{_DEFAULT.max_body >> 20}MiB"
    ),
    max_connections: Annotated[int, typer.Option(min=1, help="Open at once.")] = _DEFAULT.max_connections,
    idle_timeout: Annotated[float, typer.Option(min=0.1, help="Seconds a client may be silent.")] = (
        _DEFAULT.idle_timeout
    ),
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds an answer may take.")] = _DEFAULT.timeout,
) -> None:
    """Serve models over HTTP and gRPC: JSON records, files or tensors in."""
    from rowcall import host as machine

    machine.bound_heaps()  # importing NumPy starts threads

    from rowcall.engine.options import MAX_RUN
    from rowcall.server import app
    from rowcall.server.access import Access
    from rowcall.server.access_log import AccessLog, LogWriter
    from rowcall.server.http.routes import infer_path
    from rowcall.server.repository.catalog import Catalog
    from rowcall.server.repository.repository import Repository
    from rowcall.server.traces import traces_if_asked
    from rowcall.server.ui.sample_request import curl_line

    log.setLevel(log_level.upper())
    if log_format == "json":
        log_as_json()
    if not models and config_file is None:
        raise InvalidInput("expected a MODEL to serve, or ", Option("config"), " FILE")
    if capture is None and (capture_share, capture_size) != (1.0, _CAPTURE_SIZE):
        raise InvalidInput(
            Option("capture_share"), " and ", Option("capture_size"), " need ", Option("capture")
        )
    limits = Limits(
        max_body=checked("max_body", size_in_bytes, max_body),
        max_connections=max_connections,
        idle_timeout=idle_timeout,
        timeout=timeout,
    )
    for name, value in {"API_KEY": api_key, "TLS_CERT": tls_cert, "TLS_KEY": tls_key}.items():
        if value is None and os.environ.get(f"ROWCALL_{name}") == "":  # typer takes it for no variable
            raise InvalidInput(f"ROWCALL_{name} is empty: set it, or unset it to serve without one")
    access = Access(
        api_key=api_key,
        certificate=tls_cert,
        private_key=tls_key,
        allow_load=allow_load,
        cors_origins=tuple(cors or ()),
        host_names=(*(allow_host or ()), *[host] * (":" not in host and host != "")),
    )
    catalog = Catalog(models or [], config_file, poll_interval=poll_interval)
    repository = Repository(
        catalog, config, max(timeout, MAX_RUN), max_loaded=max_loaded, decisions=decisions
    )

    def announce(port: int, grpc_port: int | None) -> None:
        place, secure = f"[{host}]" if ":" in host else host, "s" * bool(tls_cert)
        address = f"http{secure}://{place}:{port}"
        lines = [f"Serving on {address}", f"Dashboard at {address}/ui"]
        lines += [f"gRPC on {place}:{grpc_port}"] if grpc_port else []
        for name, slot in repository.defaults.items():
            if (description := slot.description) is None:
                continue
            lines += ["", printable(name), lines_of(description), ""]
            url, is_logged = address + infer_path(name), not sys.stdout.isatty()
            lines.append(curl_line(url, description, with_key=api_key is not None, is_logged=is_logged))
        print("\n".join(lines), flush=True)

    with closing(repository), ExitStack() as stack:
        writer = requests_log = captured = None
        if access_log:
            # Its lines may fill a pipe that nobody reads. A notice must not wait behind them either.
            stack.enter_context(log_through(writer := LogWriter(sys.stderr.fileno())))
            stack.callback(writer.close)
        if (traces := traces_if_asked()) or writer:
            requests_log = AccessLog(writer, log_format == "json", traces.record if traces else None)
        if capture is not None:
            from rowcall.server.capture.capture import Capture

            max_bytes = checked("capture_size", size_in_bytes, capture_size)
            captured = Capture(capture.expanduser(), share=capture_share, max_bytes=max_bytes)
            stack.callback(captured.close)
        os.environ.setdefault("PYTHONWARNINGS", "ignore")  # for worker processes, which share the log
        repository.start(watch=watch, strict_readiness=strict_readiness)
        log_warnings_once(messages=False)
        server_config = app.ServerConfig(
            host=host,
            port=port,
            grpc_port=grpc_port,
            access=access,
            limits=limits,
            access_log=requests_log,
            capture=captured,
        )
        app.run(repository, server_config, announce)
