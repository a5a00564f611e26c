"""A registered model of MLflow's. Whoever names it allows the code of its versions."""

import os
import re
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from time import monotonic
from typing import Any, TypeVar

from rowcall.backends.mlflow.registry import client
from rowcall.errors import ModelError
from rowcall.server.repository.source import Source
from rowcall.server.repository.sources.lister import Found, Place, RemoteLister

T = TypeVar("T")

_URI = re.compile(
    r"models:/(?!m-[0-9a-f]{32}\Z)(?P<name>[^/@]+)"
    r"([@/](?P<latest>(?i:latest))|@(?P<alias>[^/@]+)|/(?P<version>[0-9]+))?"
)
_PAGE = 1000
_SEARCHED = 20  # models that a search reads for each served model. They cost less than listing that model
_listers, _searching = weakref.WeakSet["Registry"](), threading.Lock()

# By itself the client tries again for minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
PATIENCE = float(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or 20)  # seconds for one call
_open_calls = threading.Semaphore(16)  # twice the pollers, so it runs out only if calls hang


class Registry(RemoteLister):
    """With an alias or a number in its URI, it lists that version alone."""

    def __init__(self, place: Place, uri: re.Match[str]) -> None:
        super().__init__(place)
        self._uri, self._found, self.aliases = uri, list[Found](), {}
        self.name = self._name = place.name or uri["name"]
        self._summary: object = None
        _listers.add(self)
        self.state()

    def poll(self) -> None:
        """All registered models share one search a round. A model that it shows unchanged is not listed."""
        if self._summary and not self.trouble:
            with _searching:
                summaries = _summaries(turn := monotonic() // self.place.poll_interval)
            if summaries.get(self._uri["name"]) == self._summary:
                self._due_at = (turn + 1) * self.place.poll_interval
                return
        self.refresh()

    def read(self, served: Collection[str]) -> list[Found]:
        self.wait_for_first()
        return self._found

    def _list(self) -> tuple[bool, str]:
        name, alias, only = self._uri.group("name", "alias", "version")
        alias = "latest" if self._uri["latest"] else alias
        model = _ask((registry := client()).get_registered_model, name)
        aliases = {each: int(number) for each, number in model.aliases.items()}
        if model.latest_versions:  # one for each stage. MLflow reserves this alias for the highest
            aliases["latest"] = max(int(each.version) for each in model.latest_versions)
        if alias and not (only := str(aliases.get(alias, ""))):
            raise ModelError(f"it has no alias {alias!r}")
        versions, token = [_ask(registry.get_model_version, name, only)] if only else [], None
        while not only and (token or not versions):
            query = f'name="{name}"' if "'" in name else f"name='{name}'"
            versions += (page := _ask(registry.search_model_versions, query, _PAGE, page_token=token))
            if not (token := page.token):
                break
        found, unfinished = [], []
        for each in sorted(versions, key=lambda each: int(each.version)):
            location = f"models:/{name}/{each.version}"
            if each.status == "READY":
                source = Source(self._name, location, bool(only), allow_code=True, is_remote=True)
                found.append(Found(str(each.version), replace(source, created=each.creation_timestamp)))
            elif each.status == "PENDING_REGISTRATION":
                unfinished.append(location)
        changed = (found, aliases) != (self._found, self.aliases)
        self._found, self.aliases, self._summary = found, aliases, _summary_of(model)
        return changed, f"the upload of {', '.join(unfinished)} is not finished" * bool(unfinished)


def _ask(call: Callable[..., T], *arguments: object, **keywords: object) -> T:
    """The client's timeout is long, since downloads use it too. So a call that hangs is left behind."""
    answer = Future[T]()

    def work() -> None:
        try:
            answer.set_result(call(*arguments, **keywords))
        except Exception as error:
            answer.set_exception(error)
        finally:
            _open_calls.release()

    if _open_calls.acquire(blocking=False):
        threading.Thread(target=work, name="rowcall-registry", daemon=True).start()
        if wait([answer], PATIENCE).done:
            return answer.result()
    raise ModelError(f"the registry gave no answer within {PATIENCE:g} s (MLFLOW_HTTP_REQUEST_TIMEOUT)")


@lru_cache(maxsize=1)  # for one turn
def _summaries(turn: float) -> dict[str, object]:
    summaries, token, most = dict[str, object](), None, _SEARCHED * len(_listers)
    with suppress(Exception):  # a model that is left out is listed, and that reports the cause
        while len(summaries) < most:
            page = _ask(client().search_registered_models, max_results=min(most, _PAGE), page_token=token)
            summaries |= {model.name: _summary_of(model) for model in page}
            if not (token := page.token):
                break
    return summaries


def _summary_of(model: Any) -> object:
    """Moving an alias does not change the model's time."""
    newest = {each.version for each in model.latest_versions or ()}
    return model.last_updated_timestamp, dict(model.aliases), newest


def lister_for(place: Place) -> Registry | None:
    return Registry(place, uri) if (uri := _URI.fullmatch(place.location)) else None
