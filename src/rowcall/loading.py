"""From whatever names a model to a `Model`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rowcall import host
from rowcall.backends.builtin import ONNX, as_source, backend_for
from rowcall.backends.other_kinds import other_kind
from rowcall.errors import InvalidInput, ModelError
from rowcall.models.config import SEARCHED, LoadOptions, ModelConfig
from rowcall.models.example_file import is_example_file, read_example
from rowcall.models.keywords import takes_keywords
from rowcall.models.model import Model, method_taking, try_example
from rowcall.models.names import PLAN
from rowcall.models.registry import Backend
from rowcall.models.with_options import WithOptions
from rowcall.optimizers import optimized
from rowcall.tensors.methods import holds_strings

_files_read = ContextVar[list[tuple[Path, ...]] | None]("files_read", default=None)


@dataclass(frozen=True)
class Owned:
    """A model that was just loaded by name, and that nobody else holds.

    An engine closes it when it is done with it, and a worker process may load it again by that name.
    """

    model: Model


def is_owned(source: object) -> bool:
    return isinstance(source, str | os.PathLike | Owned)


@contextmanager
def files_read() -> Iterator[list[tuple[Path, ...]]]:
    """Collects the files of each model that this thread loads meanwhile, as a user's own code may."""
    token = _files_read.set(found := list[tuple[Path, ...]]())
    try:
        yield found
    finally:
        _files_read.reset(token)


@takes_keywords(LoadOptions)
def load(model: object, **options: Any) -> Model:
    """Load a file, a folder, "hf://owner/repo", a server's URL, "file.py:name" or an object.

    `outputs` are the outputs to keep; a graph's inner tensors may be named. `device` is "cpu", "cuda",
    "cuda:1" or a list; without it a model runs on the CPU, or where its plan or its weights already put it.
    `independence` overrides the check of whether rows may be batched. A callable needs a `signature`, or an
    `example`: real rows, or their file. Any model is tried on its `example`. `place` moves the stages of a
    split model, `pooling` and `normalize` are for embeddings, and `api_key` and `timeout` for other hosts.
    The options that start with `image_` say how a network of pixels is to take image files.
    With `truncate=True`, a text classifier cuts a text that is too long for it, and does not refuse it.
    With `check_spelling=False`, a tabular model takes "PRO" as a new category though it knows "pro".
    With `optimize="off"`, a tabular model runs in its own library and not on a checked, faster kernel.
    "exact" also tries faster forms of a network that give its answers, and "fast" those whose answers stay
    within `min_cosine`, `min_agreement` and `max_difference` on 200 or more rows of the `example`.
    """
    return open_model(model, ModelConfig(**vars(LoadOptions(**options))))


def open_model(model: object, config: ModelConfig, *, may_run_code: bool = True) -> Model:
    """`load`, with a whole config. Its `workers` tell a backend how many threads will share the CPUs."""
    source = as_source(model.model if isinstance(model, Owned) else model)
    backend, named = _backend_of(source), isinstance(source, str | Path)
    if backend.runs_code and not may_run_code:
        raise ModelError(f"{source} runs code when it is loaded, and the operator did not name it")
    if backend.delegates:
        return backend.load(source, partial(open_model, config=config))
    config.allow(source if named or isinstance(source, Model) else backend.name, backend.options)
    if is_example_file(config.example):
        config = replace(config, example=read_example(Path(config.example)))
    # Files or texts are an example for the raw method. They show nothing of a network's tensors.
    for_raw = (config.image_options or "example" not in backend.options) and holds_strings(config.example)
    loaded = backend.load(source, replace(config, example=None) if for_raw else config)
    if isinstance(source, Path) and (found := _files_read.get()) is not None:
        found.append(loaded.traits.files)
    if config.image_options:
        from rowcall.backends.images.plain import with_images

        loaded = with_images(loaded, config)
    # A model that is already loaded keeps the form that it was given then.
    if config.optimize in SEARCHED or not isinstance(source, Model):
        loaded = optimized(loaded, config)

    left = {name: value for name, value in config.given().items() if name not in backend.options}
    outputs, independence = left.get("outputs"), left.get("independence", "auto")
    if outputs or independence != "auto":
        loaded = WithOptions(loaded, outputs, independence)
    if named:
        host.release_memory()
    if (example := config.example if for_raw else left.get("example")) is not None:
        try_example(method_taking(loaded, example), example)
    if config.optimize in SEARCHED:
        from rowcall.optimizers.search import fastest

        loaded = fastest(loaded, config)
    return loaded


def _backend_of(source: object) -> Backend:
    if backend := backend_for(source):
        return backend
    if not isinstance(source, Path):
        raise InvalidInput(f"expected a path, a callable or a rowcall.Model, got a {type(source).__name__}")
    if source.is_dir():
        raise ModelError(
            other_kind(source)
            or f"{source} is a folder with no {PLAN}, and no config.json beside weights or a tokenizer"
        )
    if source.suffix.lower() in (".json", ".ubj", ".txt", ".cbm") and source.is_file():
        raise ModelError(
            f"{source} is not a model as XGBoost, LightGBM or CatBoost (in .cbm) writes it with save_model"
        )
    return ONNX  # its files come under many suffixes
