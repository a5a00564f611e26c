"""A server from its first socket to its last answer."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace

from rowcall.engine.dispatcher import Dispatcher
from rowcall.errors import RowcallError
from rowcall.server.connection import Connection, Connections
from rowcall.server.limits import GRACE, Limits
from rowcall.server.routes import Routes
from rowcall.server.served import Served

_SPARE_FILES = 128  # for models, the cache, and connections that are being refused


def run(
    models: Mapping[str, Dispatcher], host: str, port: int, limits: Limits, ready: Callable[[int], None]
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish accepted work. A second signal stops at once."""

    async def until_signalled() -> None:
        stop, task = asyncio.Event(), asyncio.current_task()
        assert task is not None
        loop = asyncio.get_running_loop()

        def on_signal(*_: object) -> None:
            loop.call_soon_threadsafe(task.cancel if stop.is_set() else stop.set)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        with contextlib.suppress(asyncio.CancelledError):
            await serve(models, host, port, _within_file_limit(limits), ready, stop)

    gc.collect()
    gc.freeze()  # what loading left behind is not scanned again between requests
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(until_signalled())


async def serve(
    models: Mapping[str, Dispatcher],
    host: str,
    port: int,
    limits: Limits,
    ready: Callable[[int], None],
    stop: asyncio.Event,
) -> None:
    """Listen, tell `ready` the port, and return once `stop` is set and accepted work is answered."""
    routes = Routes({name: Served(name, dispatcher) for name, dispatcher in models.items()})
    connections = Connections(routes.handle, limits)
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(connections), host, port, backlog=4096
        )
    except OSError as error:
        raise RowcallError(
            f"cannot listen on {host} port {port}: {error.strerror}. Choose another with --host and --port"
        ) from None
    try:
        ready(listener.sockets[0].getsockname()[1])
        await stop.wait()
        listener.close()
        for connection in list(connections.open):
            connection.stop()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(connections.none_open.wait(), GRACE)
    finally:
        listener.close()
        for connection in list(connections.open):
            connection.abort()


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _within_file_limit(limits: Limits) -> Limits:
    """Raise the process's limit on open files to fit the connections, or lower theirs to fit it."""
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
