"""The repository's load and unload calls, for either transport."""

import asyncio
from collections.abc import Iterable

from rowcall.errors import InvalidInput, Option
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError
from rowcall.tensors import listed


def check_allowed(server: ServerContext, action: str) -> None:
    if not server.access.allow_load:
        raise HttpError(403, f"{action} is turned off: start the server with ", Option("allow_load", True))


def change_model(
    server: ServerContext, action: str, name: str, parameters: Iterable[str]
) -> "asyncio.Future[None]":
    """Load or unload on another thread. A request can only name a model. It can never supply one."""
    check_allowed(server, action)
    if given := [key for key in parameters if key != "unload_dependents"]:
        raise InvalidInput(
            f"expected no parameters, since a model comes only from its files, got {listed(given)}"
        )
    change = server.repository.load if action == "load" else server.repository.unload
    return asyncio.get_running_loop().run_in_executor(None, change, name)
