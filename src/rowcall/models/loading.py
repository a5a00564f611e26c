"""From whatever names a model to a `Model`. A backend is imported when it is needed."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rowcall import host
from rowcall.backends.function import FunctionModel
from rowcall.device import Device
from rowcall.errors import InvalidInput, ModelError
from rowcall.models.config import LoadOptions
from rowcall.models.model import Model, call
from rowcall.models.model_files import Source
from rowcall.models.multi_device import Spread
from rowcall.models.names import HUB, PLAN, URL, is_hub_folder, python_name
from rowcall.models.probe.experiment import verdict_of
from rowcall.models.python_code import imported
from rowcall.models.wrappers import View
from rowcall.tensors import Signature


def load(
    model: object,
    *,
    outputs: Iterable[str] | str | None = None,
    device: str | Device | Sequence[str | Device] | None = None,
    independence: str = "auto",
    signature: Signature | None = None,
    example: object = None,
    place: Mapping[str | int, str | Device] | None = None,
    pooling: str | None = None,
    normalize: bool | None = None,
    api_key: str | None = None,
    timeout: float | None = None,
) -> Model:
    """Load a file, a folder, "hf://owner/repo", a server's URL, "file.py:name" or an object.

    `outputs` are the outputs to keep; a graph's inner tensors may be named. `device` is "cpu", "cuda",
    "cuda:1" or a list; without it a model runs on the CPU, or where its plan or its weights already put it.
    `independence` overrides the check of whether rows may be batched. A callable needs a `signature`, or an
    `example` of real rows. Any model is tried on its `example`, if it has one. `place` moves the stages of a
    split model, `pooling` and `normalize` are for embeddings, and `api_key` and `timeout` for other hosts.
    """
    options = LoadOptions.of(
        outputs=outputs,
        device=device,
        independence=independence,
        signature=signature,
        example=example,
        place=place,
        pooling=pooling,
        normalize=normalize,
        api_key=api_key,
        timeout=timeout,
    )
    return _opened(model, options)


def open_model(model: object, *, workers: int | None = None, **options: Any) -> Model:
    """`load`, for an engine that knows how many `workers` will share the CPUs."""
    return _opened(model, LoadOptions.of(workers=workers, **options))


def _opened(model: object, options: LoadOptions) -> Model:
    if isinstance(model, str) and (match := python_name(model)):
        model = imported(match["module"], match["name"])
    if isinstance(model, str) and model.startswith(HUB):
        from rowcall.backends.huggingface.download import Repository

        hub = Repository(model)
        return _from_folder(hub.folder, options, title=model, weights=hub.file, fetch=hub.fetch)
    if isinstance(model, type) and issubclass(model, Model):
        model = model()
    if isinstance(model, str) and URL.match(model):
        from rowcall.backends.remote import RemoteModel

        options.allow(model, "api_key", "timeout")
        return _finished(RemoteModel(model, options.api_key, options.timeout), options)
    if not isinstance(model, str | os.PathLike):
        return _from_object(model, options)
    loaded = _from_path(Path(model).expanduser(), options)
    host.release_memory()
    return loaded


def _from_path(path: Path, options: LoadOptions) -> Model:
    if (path / PLAN).is_file():
        from rowcall.backends.pipeline import PipelineModel

        options.allow(path, "devices", "place", "api_key", "timeout")
        return _tried(PipelineModel(path, options), options)
    if path.is_dir():
        if not is_hub_folder(path):
            raise ModelError(
                f"{path} is a folder with no {PLAN}, and no config.json beside weights or a tokenizer"
            )
        return _from_folder(path, options, title=str(path))
    if path.suffix.lower() == ".pt2":
        return _program(path, options)
    if path.suffix.lower() in (".skops", ".joblib"):
        return _estimator(Source(path), options)
    from rowcall.backends.onnx.model import OnnxModel

    options.allow(path, "devices")
    return _tried(_on_each_device(lambda one: OnnxModel(Source(path), one), options), options)


def _from_folder(folder: Path, options: LoadOptions, **where: Any) -> Model:
    from rowcall.backends.huggingface.folder import open_folder

    model = _on_each_device(partial(open_folder, folder, **where), options)
    host.release_memory()
    return _finished(model, options)


def _from_object(model: object, options: LoadOptions) -> Model:
    if isinstance(model, Model):
        options.allow(repr(model))
        if not isinstance(getattr(model, "signature", None), Signature):
            raise ModelError(f"{type(model).__name__} must set `signature` to a rowcall.Signature")
        return _finished(model, options)
    if _is_a(model, "sklearn.base", "BaseEstimator"):
        return _estimator(model, options)
    if _is_a(model, "torch.export", "ExportedProgram"):
        return _program(model, options)
    if _is_a(model, "torch.nn", "Module"):
        from rowcall.backends.torch.module import ModuleModel

        options.allow("a PyTorch module", "devices", "signature")
        module = _on_each_device(partial(ModuleModel, model), options)
        return _finished(module, replace(options, example=options.signature and options.example))
    if not callable(model):
        raise InvalidInput(f"expected a path, a callable or a rowcall.Model, got a {type(model).__name__}")
    options.allow("a function", "signature")
    signature, example = options.signature, options.example
    if signature is None and example is None:
        signature, example = getattr(model, "signature", None), getattr(model, "example", None)
    function = FunctionModel(model, signature, example)
    function.independence = verdict_of(function)
    return _finished(function, replace(options, example=signature and example))  # learning has run it


def _program(program: object, options: LoadOptions) -> Model:
    from rowcall.backends.torch.program import ProgramModel, source_of

    options.allow("an exported program", "devices")
    source = Source(program) if isinstance(program, Path) else source_of(program)
    return _finished(_on_each_device(partial(ProgramModel, source), options), options)


def _estimator(source: object, options: LoadOptions) -> Model:
    from rowcall.backends.sklearn.model import SklearnModel

    options.allow("a scikit-learn estimator", "signature")
    return _finished(SklearnModel(source, options), replace(options, example=None))


def _is_a(model: object, module: str, name: str) -> bool:
    """Whoever made such an object has imported its library, so that need not be done here."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def _on_each_device(make: Callable[[LoadOptions], Model], options: LoadOptions) -> Model:
    if len(options.devices) < 2:
        return make(options)
    if len({device.kind for device in options.devices}) > 1:  # a row's answer would depend on its luck
        raise InvalidInput(
            f"device: expected devices of one kind, got {', '.join(map(str, options.devices))}"
        )
    return Spread([make(replace(options, devices=(device,))) for device in options.devices])


def _finished(model: Model, options: LoadOptions) -> Model:
    """For a backend that leaves `outputs` and `independence` to others."""
    plain = options.outputs is None and options.independence == "auto"
    return _tried(model if plain else View(model, options.outputs, options.independence), options)


def _tried(model: Model, options: LoadOptions) -> Model:
    if options.example is not None:
        call(model, rows := model.signature.check(options.example))
        model._example, model._untried = rows, False
    return model
