"""A model's rollout: its state, and promoting or rolling back by hand."""

import asyncio

import msgspec

from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route
from rowcall.server.repository.control import check_allowed
from rowcall.server.rollout.rollouts import Action
from rowcall.server.rollout.status import RolloutStatus, status_of
from rowcall.wire import json_text
from rowcall.wire.codec import Body

_PATH = "/models/{name}/rollout"


class RolloutRequest(msgspec.Struct, forbid_unknown_fields=True):
    action: Action


def _status(server: ServerContext, _: Exchange, __: Body, name: str) -> RolloutStatus:
    server.router.versions_of(name)  # it raises for an unknown model
    return status_of(server.repository, name)


def _act(server: ServerContext, exchange: Exchange, request: RolloutRequest, name: str) -> None:
    check_allowed(server, request.action)
    server.router.versions_of(name)
    act = server.repository.rollouts.act
    change = asyncio.get_running_loop().run_in_executor(None, act, name, request.action)
    exchange.reply_after(change, lambda: json_text.encode(status_of(server.repository, name)))


ROUTES = [
    Route("GET", _PATH, _status, "Each version's role and figures", RolloutStatus),
    Route("POST", _PATH, _act, "Promote or roll back", RolloutStatus, RolloutRequest),
]
