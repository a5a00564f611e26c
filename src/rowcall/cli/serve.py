"""`rowcall serve`"""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from rowcall.cli.inspect import describe
from rowcall.cli.options import (
    MODEL_HELP,
    CacheDir,
    CacheNamespace,
    CacheSize,
    Example,
    Independence,
    Outputs,
    cache_from,
    load_model,
    size_in_bytes,
)
from rowcall.errors import InvalidInput
from rowcall.server.limits import Limits

_DEFAULT = Limits()


def serve(
    models: Annotated[list[str], typer.Argument(metavar="[NAME=]MODEL...", help=MODEL_HELP)],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    outputs: Outputs = None,
    cache: CacheDir = None,
    cache_size: CacheSize = None,
    cache_namespace: CacheNamespace = None,
    independence: Independence = "auto",
    example: Example = None,
    mode: Annotated[
        Literal["batched", "sequential"], typer.Option(help="Merge requests, or not.")
    ] = "batched",
    workers: Annotated[
        int | None, typer.Option(help="Threads a model. [default: from the usable CPUs]")
    ] = None,
    max_batch: Annotated[int | None, typer.Option(help="Rows a batch. [default: from run time]")] = None,
    max_wait: Annotated[float, typer.Option(help="Seconds to wait for a fuller batch.")] = 0.0,
    max_queue: Annotated[int | None, typer.Option(help="Waiting rows a model. [default: 1,048,576]")] = None,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request.")] = (
        f"{_DEFAULT.max_body >> 20}MiB"
    ),
    max_connections: Annotated[int, typer.Option(min=1, help="Open at once.")] = _DEFAULT.max_connections,
    idle_timeout: Annotated[float, typer.Option(min=0.1, help="Seconds a client may be silent.")] = (
        _DEFAULT.idle_timeout
    ),
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds an answer may take.")] = _DEFAULT.timeout,
) -> None:
    """Serve models over the Open Inference Protocol, for Triton's and KServe's HTTP clients."""
    from rowcall.engine.dispatcher import Dispatcher
    from rowcall.engine.options import Options
    from rowcall.server import lifetime
    from rowcall.server.curl import curl_line
    from rowcall.server.routes import infer_path

    options = Options(workers=workers, mode=mode, max_batch=max_batch, max_wait=max_wait, max_queue=max_queue)
    limits = Limits(
        max_body=size_in_bytes(max_body, "--max-body"),
        max_connections=max_connections,
        idle_timeout=idle_timeout,
        timeout=timeout,
    )
    settings = cache_from(cache, cache_size, cache_namespace)
    dispatchers: dict[str, Dispatcher] = {}

    def announce(port: int) -> None:
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        lines = [f"Serving on {address}"]
        for name, dispatcher in dispatchers.items():
            model = dispatcher.pool.version.model
            lines += ["", name, describe(model), "", curl_line(address + infer_path(name), model)]
        print("\n".join(lines), flush=True)

    with ExitStack() as stack:
        for name, source in _named(models).items():
            model = load_model(source, outputs, independence, example, workers)
            own = settings
            if settings and settings.namespace and len(models) > 1 and model.fingerprint is None:
                own = replace(settings, namespace=f"{settings.namespace}/{name}")  # one for each model
            dispatchers[name] = Dispatcher(model, replace(options, cache=own), owned=True)
            stack.callback(dispatchers[name].close, 5.0)  # for the cache: every client has had its answer
        lifetime.run(dispatchers, host, port, limits, announce)


def _named(arguments: list[str]) -> dict[str, str]:
    from rowcall.models.loading import PYTHON_NAME

    sources: dict[str, str] = {}
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or not name or "/" in name or os.path.exists(argument):
            source, python = argument, PYTHON_NAME.fullmatch(argument)
            if python is None or python["module"].endswith(".py"):
                name = Path(python["module"] if python else argument).stem
            else:
                name = python["module"].rpartition(".")[2]
        if name in sources:
            raise InvalidInput(f"two models are named {name!r}: name them, as in first={sources[name]}")
        sources[name] = source
    return sources
