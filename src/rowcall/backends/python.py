"""The user's own Python: a `Model`, or a name such as file.py:name."""

from collections.abc import Callable

from rowcall.errors import ModelError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.python_code import imported
from rowcall.models.traits import Traits
from rowcall.tensors import Signature


def load_name(name: str, open_model: Callable[[object], Model]) -> Model:
    module, _, attribute = name.rpartition(":")
    return open_model(imported(module, attribute))


def load_model(given: Model | type[Model], config: ModelConfig) -> Model:
    model = given if isinstance(given, Model) else given()
    for name, kind in (("signature", Signature), ("traits", Traits)):
        if not isinstance(getattr(model, name, None), kind):
            raise ModelError(f"{type(model).__name__} must set `{name}` to a rowcall.{kind.__name__}")
    return model
