"""The repository's load and unload calls, for either transport."""

import asyncio
from collections.abc import Iterable

from rowcall.errors import InvalidInput
from rowcall.server.access import Access
from rowcall.server.http.exchange import Refusal
from rowcall.server.repository.repository import Repository
from rowcall.tensors import listed


def change_model(
    repository: Repository, access: Access, action: str, name: str, parameters: Iterable[str]
) -> "asyncio.Future[None]":
    """Load or unload on another thread. A request can only point at a model, never supply one."""
    if not access.allow_load:
        raise Refusal(403, f"{action} is turned off: start the server with --allow-load")
    if given := [key for key in parameters if key != "unload_dependents"]:
        raise InvalidInput(
            f"expected no parameters, since a model comes only from its files, got {listed(given)}"
        )
    change = repository.load if action == "load" else repository.unload
    return asyncio.get_running_loop().run_in_executor(None, change, name)
