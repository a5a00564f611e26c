"""Each served model's options: the command line's where they suit it, and over those its own."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from rowcall.cache.settings import Cache
from rowcall.errors import InvalidInput, Option, RowcallError, UnsuitedOption
from rowcall.loading import open_model
from rowcall.models.config import AnswerOptions, CacheOptions, EngineOptions, ModelConfig, declarations
from rowcall.models.model import Model
from rowcall.models.model_files import confined_to
from rowcall.server.repository.source import Source

log = logging.getLogger("rowcall")


class ModelOptions:
    """With `several` models, one that refuses an option of the command line is loaded without it."""

    def __init__(self, shared: ModelConfig, max_run: float | None, *, several: bool) -> None:
        self._shared, self._max_run, self._several = shared, max_run, several
        self._takers: dict[str, set[str]] = {name: set() for name in shared.given()}  # models, by option
        self._refusals: dict[str, RowcallError] = {}
        self._namespaces: set[tuple[object, str]] = set()  # in which a model has stored rows

    def config_of(self, source: Source) -> ModelConfig:
        try:
            config = replace(self._shared, **source.options)
        except InvalidInput as error:
            raise InvalidInput(f"[models.{source.name}]: {error}") from None  # as keys, not as flags
        return replace(config, max_run=config.max_run or self._max_run) if config.processes else config

    def open(self, source: Source) -> Model:
        config = self.config_of(source)
        may_run_code = source.named or source.allow_code
        # As text, a file's name could name code.
        location = source.location if source.named or source.is_remote else Path(source.location)
        # A model that took an option before must take it again, or a broken file could pass for a good one.
        optional = {n for n, takers in self._takers.items() if self._several and source.name not in takers}
        optional -= source.options.keys()
        refusals: dict[str, RowcallError] = {}
        while True:
            try:
                load = partial(open_model, config=config, may_run_code=may_run_code)
                with confined_to(source.folder):
                    model = source.store.open(Path(location), load) if source.store else load(location)
                break
            except InvalidInput as error:
                if (name := _refused_option(error, optional - refusals.keys())) is None:
                    raise refusals.get("example", error) from None
                refusals[name] = error
                config = replace(config, **{name: getattr(ModelConfig, name)})
        for name in self._takers.keys() - refusals.keys() - source.options.keys():
            self._takers[name].add(source.name)
        for name in refusals:
            log.info("%s is loaded without %s, which does not suit it", source.name, Option(name))
        self._refusals |= refusals
        return model

    def refuse_unused(self) -> None:
        """An option that suits no model at all is a mistake."""
        for name, error in self._refusals.items():
            if not self._takers[name]:
                raise error

    def engine_config(self, source: Source, model: Model, *, after_edit: bool) -> ModelConfig:
        """Models without a fingerprint must not share a namespace: not at once, nor one after the other."""
        config = self.config_of(source)
        if not config.cache_namespace or not self._several or model.fingerprint is not None:
            return config
        namespace = f"{config.cache_namespace}/{source.name}"
        if after_edit and (Path(str(config.cache)).resolve(), namespace) in self._namespaces:
            log.warning(
                "%s is cached only in memory: it has no fingerprint, and the namespace %r stands for "
                "the model before the edit",
                *(source.name, config.cache_namespace),
            )
            return replace(config, cache=Cache(), cache_size=None, cache_namespace=None)
        self._namespaces.add((Path(str(config.cache)).resolve(), namespace))
        return replace(config, cache_namespace=namespace)


def needs_new_engine(old: Source, new: Source) -> bool:
    names = (*declarations(EngineOptions), *declarations(CacheOptions), *declarations(AnswerOptions))
    return any(old.options.get(name) != new.options.get(name) for name in names)


def _refused_option(error: InvalidInput, candidates: set[str]) -> str | None:
    """Only loading tells what a model takes: a name in Python, or a hub folder, may hold any kind."""
    if isinstance(error, UnsuitedOption) and error.option in candidates:
        return error.option
    return "example" if "example" in candidates else None  # if it then loads, the example was another's
