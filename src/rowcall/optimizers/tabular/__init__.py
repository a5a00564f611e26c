"""Trees, linear models and small networks without their library's cost for each call."""

import warnings

from rowcall.models.model import Model
from rowcall.optimizers.tabular import checks
from rowcall.optimizers.tabular.conversion import convert
from rowcall.optimizers.tabular.model import OptimizedModel
from rowcall.optimizers.tabular.router import Router
from rowcall.optimizers.tabular.signals import Mismatch, Unsupported


def faster_model(model: Model) -> Model | str:
    """A model that gives the same answers, with `model` as its `wrapped`. Or the reason why there is none."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they would be about rows that nobody sent
            conversion = convert(model)
            rows = conversion.check()
            batch = min(512, conversion.max_rows) if conversion.whole else 32  # other steps may be slow
            router = Router.timed(conversion.run, conversion.library, rows, batch)
    except Unsupported as reason:
        return str(reason)
    except Mismatch as mismatch:
        checks.Mismatches.of(model).report(mismatch)
        return f"its faster form gave another answer: {mismatch}"
    except Exception as error:  # another release of a library may keep its fitted values elsewhere
        return f"it could not be converted: {type(error).__name__}: {error}"
    return OptimizedModel(model, conversion, router)
