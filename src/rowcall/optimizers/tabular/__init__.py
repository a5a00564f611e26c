"""Trees, linear models and small networks on rowcall's kernels.

A reader for each library gives a `Plan`, a `Form` runs it, and `OptimizedModel` holds it to the library.
"""

import warnings

from rowcall.backends.boosters.model import BoosterModel
from rowcall.backends.kinds import TabularModel
from rowcall.kernels.trees import BadTrees
from rowcall.models.model import Model
from rowcall.optimizers.tabular import boosters
from rowcall.optimizers.tabular.checks import Faults
from rowcall.optimizers.tabular.model import OptimizedModel
from rowcall.optimizers.tabular.plan import Combined, Plan
from rowcall.optimizers.tabular.signals import Mismatch, Unsupported, require
from rowcall.tensors import Tensors


def faster_model(model: Model) -> Model | str:
    """A model that gives the same answers, with `model` as its `wrapped`. Or the reason why there is none.

    A server logs that reason, so it leaves out an error's message, which may quote values of training.
    """
    with warnings.catch_warnings(action="ignore"):  # they would be about rows that nobody sent
        try:
            return OptimizedModel(model, plan_of)
        except (Unsupported, BadTrees) as reason:
            return str(reason)
        except Mismatch as mismatch:
            Faults(model).report_mismatch(mismatch)
            return f"its kernel gave another answer: {mismatch}"
        except Exception as error:
            Faults(model).report_error(error)
            return f"its kernel raised {type(error).__name__}"


def plan_of(model: Model, example: Tensors | None = None) -> Plan | Combined:
    """`example` is a row in the types that the plan is for, where inputs keep their small types."""
    require(isinstance(model, TabularModel), "it is not a scikit-learn estimator or a booster")
    try:
        if isinstance(model, BoosterModel):
            return boosters.plan_of(model)
        from rowcall.optimizers.tabular import pipelines  # it imports scikit-learn

        return pipelines.plan_of(model, example or model.traits.example or {})
    except (Unsupported, BadTrees):
        raise
    except Exception as error:  # another release of a library may keep its fitted values elsewhere
        raise Unsupported(f"it could not be converted: {type(error).__name__}") from error
