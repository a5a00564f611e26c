"""Each model's part of a cache. Two models must never share one."""

import inspect
import logging
import secrets
from dataclasses import dataclass, field

import numpy as np

from rowcall.cache import Cache
from rowcall.cache.entries import Entry, entries_of, keys_of, model_id
from rowcall.cache.store import Store
from rowcall.errors import InvalidInput, Option
from rowcall.models.model import Model, title_of
from rowcall.models.verdict import Verdict
from rowcall.models.wrapper import users_object
from rowcall.tensors import Signature
from rowcall.tensors.methods import RAW

log = logging.getLogger("rowcall")


@dataclass(eq=False)
class CacheScope:
    """One model's part of the store."""

    store: Store
    signature: Signature
    identity: tuple[str | None, ...]
    label: str
    on_disk: bool
    _ids: dict[str, bytes] = field(default_factory=dict)
    _warned: bool = False

    def model_id(self, verdict: Verdict) -> bytes:
        # Rows cached while the model was treated as independent must not be served once it is known to be
        # coupled, nor to a user who did not declare it independent.
        grounds = "coupled" if verdict.coupled else "declared" if verdict.declared else "probed"
        if grounds not in self._ids:
            self._ids[grounds] = model_id(self.signature, *self.identity, grounds)
            if self.on_disk:
                self.store.label(self._ids[grounds], self.label)
        return self._ids[grounds]

    def get(self, keys: list[bytes]) -> list[Entry | None]:
        return self.store.get(keys, on_disk=self.on_disk)

    def put(self, entries: dict[bytes, Entry], payload: int) -> None:
        self.store.put(entries, payload, on_disk=self.on_disk)

    def revocation(self) -> tuple[str, bool] | None:
        """Why an earlier process found this model to be coupled, and whether an audit found that."""
        (entry,) = self.get([self._revocation_key()])
        return None if entry is None else (str(entry[1]), entry[2] == "audit")

    def record_revocation(self, reason: str, failed_audit: bool) -> None:
        texts = {"reason": reason, "found by": "audit" if failed_audit else "check"}
        (entry,) = entries_of({name: np.array([text], object) for name, text in texts.items()}, 1)
        self.put({self._revocation_key(): entry}, len(reason))

    def _revocation_key(self) -> bytes:
        """It is stored as a row with no inputs, which no request has."""
        return keys_of(model_id(self.signature, *self.identity, "probed"), {}, None)[0]

    def for_method(self, method: str, model: Model) -> "CacheScope":
        """Without a fingerprint, what stands for the whole model also stands for its other methods."""
        name, namespace = self.identity
        # Two methods may have one signature and one fingerprint. The raw one's stored keys lack its name.
        identity = (model.fingerprint or name, namespace) + (() if method == RAW else (method,))
        return CacheScope(self.store, model.signature, identity, f"{self.label}, {method}", self.on_disk)

    def first_warning(self) -> bool:
        first, self._warned = not self._warned, True
        return first


class CacheScopes:
    """A namespace stands for one model: the first without a fingerprint that the engine is given."""

    def __init__(self, settings: Cache, *, waits_for_disk: bool) -> None:
        self.store = Store(settings, waits_for_disk=waits_for_disk)
        self._namespace_taken = False
        self._named: object = None  # the model that the namespace stands for

    def scope_for(self, model: Model, serving: Model | None) -> CacheScope:
        namespace, name, on_disk = self.store.settings.namespace, model.fingerprint, True
        if name is None:
            name, on_disk = self._name_for(model, serving)
            name = name or model.traits.low_precision  # its answers are not those of the namespace's model
        elif not isinstance(name, str):
            raise InvalidInput(f"{model!r}: expected its fingerprint to be a str or None, got {name!r}")
        label = ", ".join(filter(None, [title_of(model), name and name[:12], namespace]))
        return CacheScope(self.store, model.signature, (name, namespace), label, on_disk)

    def _name_for(self, model: Model, serving: Model | None) -> tuple[str | None, bool]:
        settings, own = self.store.settings, users_object(model)
        require_identity(model, settings)
        if not self._namespace_taken:
            self._namespace_taken, self._named = True, own if settings.namespace else None
            return None, True
        if _is_same(own, self._named):
            if serving is None or not _is_same(own, users_object(serving)):
                return None, True
            self._named = None  # swapping a model in for itself says that it has changed
        if settings.folder is not None:
            log.warning(
                "%r is cached only in memory: it has no fingerprint, and the namespace %r stands for the "
                "model before it. Set its `fingerprint` to keep its rows on disk.",
                *(model, settings.namespace),
            )
        return secrets.token_hex(16), False


def _is_same(a: object, b: object) -> bool:
    """A bound method is a new object each time it is looked up."""
    return a is b or (inspect.ismethod(a) and a == b)


def require_identity(model: Model, settings: Cache) -> None:
    if model.fingerprint is None and settings.folder is not None and settings.namespace is None:
        raise InvalidInput(
            f"{model!r} has no fingerprint, so a cache on disk could not tell when it changes. Give the "
            "`Cache`, or the command, ",
            Option("namespace", "scorer-v1"),
            ", and change that whenever its answers change",
        )
