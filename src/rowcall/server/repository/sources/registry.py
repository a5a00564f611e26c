"""A registered model of MLflow's. Whoever names it allows the code of its versions."""

import os
import re
from collections.abc import Collection
from dataclasses import replace

from rowcall.backends.mlflow.registry import client
from rowcall.errors import ModelError
from rowcall.server.repository.source import Source
from rowcall.server.repository.sources.lister import Found, Place, RemoteLister

_URI = re.compile(r"models:/(?!m-[0-9a-f]{32}\Z)(?P<name>[^/@]+)(@(?P<alias>[^/@]+)|/(?P<version>[0-9]+))?")
_PAGE = 1000

# By itself the client tries again for minutes, and draws bars in the log.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")


class Registry(RemoteLister):
    """With an alias or a number in its URI, it lists that version alone."""

    def __init__(self, place: Place, uri: re.Match[str]) -> None:
        super().__init__(place)
        self._uri, self._found, self.aliases = uri, list[Found](), {}
        self.name = self._name = place.name or uri["name"]
        self.state()

    def read(self, served: Collection[str]) -> list[Found]:
        self.wait_for_first()
        return self._found

    def _list(self) -> tuple[bool, str]:
        name, alias, only = self._uri.group("name", "alias", "version")
        registry = client()
        aliases = {each: int(number) for each, number in registry.get_registered_model(name).aliases.items()}
        if alias and not (only := str(aliases.get(alias, ""))):
            raise ModelError(f"it has no alias {alias!r}")
        versions, token = [registry.get_model_version(name, only)] if only else [], None
        while not only and (token or not versions):
            query = f'name="{name}"' if "'" in name else f"name='{name}'"
            versions += (page := registry.search_model_versions(query, _PAGE, page_token=token))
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
        self._found, self.aliases = found, aliases
        return changed, f"the upload of {', '.join(unfinished)} is not finished" * bool(unfinished)


def lister_for(place: Place) -> Registry | None:
    return Registry(place, uri) if (uri := _URI.fullmatch(place.location)) else None
