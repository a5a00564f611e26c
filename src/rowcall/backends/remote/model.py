"""A remote model: pinned to what was there when it was loaded, with bounded retries."""

import hashlib
import os
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import SplitResult, urlsplit

import numpy as np

from rowcall.backends.remote.client import Busy, Link, Settings
from rowcall.backends.remote.optional_inputs import WithOptionalInputs
from rowcall.errors import InvalidInput, ModelChanged, ModelError, RowcallError, Unavailable
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, fingerprint_of, set_verdict, verdict_of
from rowcall.models.replaceable import Replaceable
from rowcall.models.traits import Traits
from rowcall.models.verdict import Verdict
from rowcall.tensors import Signature, Tensors, TensorSpec, join_rows, row_count, take_rows
from rowcall.tensors.spec import from_json_text, to_json_text

T = TypeVar("T")

_TIMEOUT = 60.0
_PAUSES = (0.05, 0.2, 0.8, 2.0)  # seconds before each further try


def load(url: str, config: ModelConfig) -> Model:
    return RemoteModel(url, config.api_key, config.timeout, config.signature)


class RemoteModel(Replaceable):
    concurrency = 8  # its time is mostly the network's and another machine's
    traits = Traits(platform="remote", loose_shapes=True)  # servers declare the shapes of outputs loosely

    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, signature: Signature | None = None
    ) -> None:
        api_key = api_key or os.environ.get("ROWCALL_REMOTE_API_KEY")
        self._recipe, self._url = (url, api_key, timeout, signature), url
        self._link = _link(url, api_key, timeout or _TIMEOUT)
        try:
            description = self._with_retries(self._link.describe)
            facts = description.facts
            settings = Settings() if facts else self._with_retries(self._link.settings)
        except RowcallError as error:
            self.close()
            raise ModelError(f"cannot load {error}") from None
        own = facts.get("signature")  # with the types and free ranks that the protocols cannot say
        sides = [[TensorSpec(*spec) for spec in side] for side in own or ()]
        if own:
            sides[0] = [_as_served(spec, facts) for spec in sides[0]]
        declared = signature or (Signature(*sides) if own else description.signature)
        if declared is None:
            self.close()
            raise ModelError(f"{url} declares no inputs and outputs: load it in Python with `signature=`")
        self.signature = WithOptionalInputs(declared, settings.optional) if settings.optional else declared
        self._most_rows = settings.most_rows
        self.classes, self.pin = facts.get("classes"), facts.get("fingerprint")
        if self.pin:
            self.fingerprint = hashlib.sha256(f"remote {self.pin}".encode()).hexdigest()
            if signature:
                specs = [list(map(str, side)) for side in (signature.inputs, signature.outputs)]
                self.fingerprint = fingerprint_of(b"", self.fingerprint, specs)
        if facts.get("independence", "auto") != "auto":
            reason = f"its server says that {facts['reason']}"
            set_verdict(self, Verdict(facts["independence"], reason, facts["random"], facts["row_for_row"]))
        set_verdict(self, verdict_of(self))
        self._outputs = [spec.name for spec in self.signature.outputs]
        # The encoders write None as "", which these inputs would take for a value.
        with_gaps = (s for s in self.signature.inputs if s.is_string and s.column.takes_missing)
        self._refusing_null = [spec.name for spec in with_gaps if not spec.column.empty_is_missing]

    def run(self, inputs: Tensors) -> Tensors:
        if isinstance(self.signature, WithOptionalInputs):
            inputs = self.signature.without_absent(inputs)
        step = self._most_rows
        if step and self.independence != "coupled" and (rows := row_count(inputs)) > step:
            return join_rows([self.run(take_rows(inputs, slice(n, n + step))) for n in range(0, rows, step)])
        for name in self._refusing_null:
            if name in inputs and None in np.ravel(inputs[name]).tolist():
                raise InvalidInput(
                    f"input {name!r}: a missing value cannot be sent, since the protocol has no null and "
                    "this model takes an empty string for a value"
                )
        inputs = to_json_text(inputs, self.signature.inputs)
        outputs = self._with_retries(partial(self._link.infer, inputs, self._outputs, self.pin))
        try:
            return from_json_text(outputs, self.signature.outputs)
        except InvalidInput as error:
            raise ModelError(f"{self._url}: ", error) from None

    def close(self) -> None:
        self._link.close()

    def check_unchanged(self) -> None:
        if self.pin and self._with_retries(self._link.describe).facts.get("fingerprint") != self.pin:
            raise ModelChanged(f"{self._url}: the model there has been replaced")

    def reload(self) -> Model:
        return RemoteModel(*self._recipe)

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteModel, self._recipe, {"pin": self.pin, "fingerprint": self.fingerprint}

    def __repr__(self) -> str:
        return f"<remote model {self._url}>"

    def _with_retries(self, call: Callable[[], T]) -> T:
        pauses = iter(_PAUSES)
        while True:
            try:
                return call()
            except Busy as busy:
                if (pause := next(pauses, None)) is None:
                    raise Unavailable(f"{self._url}: {busy}, in {len(_PAUSES) + 1} tries") from None
                time.sleep(pause * random.uniform(0.5, 1))  # so that callers do not come back together
            except RowcallError as error:
                raise type(error)(f"{self._url}: ", error) from None


def _as_served(spec: TensorSpec, facts: Mapping[str, Any]) -> TensorSpec:
    column, gaps = spec.column, facts.get("takes_missing", {})
    if spec.name in facts.get("keeps_small_types", ()):  # the server widens what it does not keep
        column = replace(column, keeps_small_types=True, keeps_integers=True)
    if spec.name in gaps:
        empty_is_missing, categories = gaps[spec.name]
        column = replace(column, takes_missing=True, categories=tuple(categories))
        column = column if empty_is_missing else replace(column, kind="text")
    return spec.with_column(column)


def _link(url: str, api_key: str | None, timeout: float) -> Link:
    parts = _parts(url)
    if parts.scheme in ("grpc", "grpcs"):
        from rowcall.backends.remote.grpc_client import GrpcLink

        return GrpcLink(parts, api_key, timeout)
    from rowcall.backends.remote.http_client import GraphPipeLink, HttpLink

    return (HttpLink if parts.scheme.startswith("http") else GraphPipeLink)(parts, api_key, timeout)


def _parts(url: str) -> SplitResult:
    forms = "http://HOST:PORT/v2/models/NAME, grpc://HOST:PORT/NAME or graphpipe://HOST:PORT[/PATH]"
    try:
        parts = urlsplit(url)
        if parts.username is not None:  # it would show in every message
            raise InvalidInput("expected a URL with no user or password: give api_key= instead")
        needs = {"http": "/v2/models/", "grpc": "/", "graphpipe": ""}.get(parts.scheme.removesuffix("s"))
        if needs is not None and parts.hostname and parts.port != 0 and needs in parts.path.rstrip("/"):
            return parts
    except InvalidInput:
        raise
    except ValueError:
        pass
    raise InvalidInput(f"expected {forms}, or their forms with an s for TLS, got {url}")
