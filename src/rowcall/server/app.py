"""Starts the HTTP and gRPC servers, and shuts them down."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from rowcall.errors import Option, RowcallError
from rowcall.server.access import Access, is_loopback
from rowcall.server.access_log import AccessLog
from rowcall.server.apis import ROUTES
from rowcall.server.context import ServerContext
from rowcall.server.http.connection import Connection, Connections
from rowcall.server.http.logged import LoggedConnection
from rowcall.server.http.routes import RouteTable
from rowcall.server.limits import SHUTDOWN_TIMEOUT, Limits
from rowcall.server.repository.repository import Repository
from rowcall.server.router import Router
from rowcall.server.ui.history import History

if TYPE_CHECKING:  # it imports pyarrow
    from rowcall.server.capture.capture import Capture

log = logging.getLogger("rowcall")

_SPARE_FILES = 128  # for models, the cache, and connections that are being refused

Ready = Callable[[int, int | None], None]  # is called with the HTTP port and the gRPC port


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 0
    grpc_port: int | None = None
    access: Access = field(default_factory=Access)
    limits: Limits = field(default_factory=Limits)
    access_log: AccessLog | None = None
    capture: "Capture | None" = None


def run(repository: Repository, config: ServerConfig, ready: Ready) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish accepted work. A second signal stops at once."""

    async def until_signalled() -> None:
        stop, task = asyncio.Event(), asyncio.current_task()
        assert task is not None
        loop = asyncio.get_running_loop()

        def on_signal(*_: object) -> None:
            if not loop.is_closed():  # or else all that is left is to write the cache and the capture
                loop.call_soon_threadsafe(task.cancel if stop.is_set() else stop.set)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        with contextlib.suppress(asyncio.CancelledError):
            await serve(repository, replace(config, limits=_within_file_limit(config.limits)), ready, stop)

    gc.collect()
    gc.freeze()  # so that the collector does not scan the loaded models again between requests
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(until_signalled())


async def serve(repository: Repository, config: ServerConfig, ready: Ready, stop: asyncio.Event) -> None:
    """Listen, and return once `stop` is set and accepted work is answered."""
    history, repository.loader.loop = History(repository), asyncio.get_running_loop()
    server = ServerContext(
        repository, Router(repository), config.access, config.limits, history, config.capture
    )
    if config.capture:
        repository.observe(config.capture.observe)
    routes = RouteTable(server, ROUTES)
    connections = Connections(routes, config.limits, config.access_log)
    http = LoggedConnection if config.access_log else Connection
    listeners, grpc_port, keeping_history = [], None, asyncio.create_task(history.keep())
    try:
        if config.grpc_port is not None:  # first, so that both ports answer once HTTP's health check does
            from rowcall.server.grpc.service import Service

            connect = Service(server, connections).connection
            listeners.append(await _listen(connect, config, config.grpc_port, "grpc_port", "h2"))
            grpc_port = listeners[0].sockets[0].getsockname()[1]
        listeners.append(await _listen(lambda: http(connections), config, config.port, "port"))
        addresses = [each.getsockname() for each in listeners[-1].sockets]
        if config.access.api_key is None and not all(is_loopback(address[0]) for address in addresses):
            routes.checks_host, server.is_open = False, True
            log.warning(
                "listening on %s with no %s: anyone who can reach it may call", config.host, Option("api_key")
            )
        elif config.capture:  # the status page may then show callers' rows, so not to everyone
            repository.rollouts.keeps_rows = True
        ready(addresses[0][1], grpc_port)
        await stop.wait()
        for listener in listeners:
            listener.close()
        for connection in list(connections.open):
            connection.stop()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(connections.none_open.wait(), SHUTDOWN_TIMEOUT)
    finally:
        keeping_history.cancel()
        for listener in listeners:
            listener.close()
        for connection in list(connections.open):
            connection.abort()


async def _listen(
    connect: Callable[[], asyncio.BaseProtocol], config: ServerConfig, port: int, option: str, *alpn: str
) -> asyncio.Server:
    if (tls := config.access.tls()) and alpn:
        tls.set_alpn_protocols(alpn)
    try:
        return await asyncio.get_running_loop().create_server(
            connect, config.host, port, backlog=4096, ssl=tls
        )
    except OSError as error:
        raise RowcallError(
            f"cannot listen on {config.host} port {port}: {error.strerror}. Choose another with ",
            *(Option("host"), " and ", Option(option)),
        ) from None


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _within_file_limit(limits: Limits) -> Limits:
    """Raise the process's limit on open files to fit the connections, or else allow fewer connections."""
    if sys.platform == "win32":
        return limits
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.max_connections + _SPARE_FILES
    if 0 <= soft < wanted:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return replace(limits, max_connections=max(1, min(limits.max_connections, soft - _SPARE_FILES)))
    return limits
