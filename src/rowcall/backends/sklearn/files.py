"""An estimator out of a .skops file or a pickle, and the objects that it is made of."""

import copy
import io
import pickle
import sys
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import joblib
import numpy as np
from sklearn.base import BaseEstimator

from rowcall.backends.boosters.libraries import LIBRARIES, booster_of
from rowcall.errors import ModelError, RowcallError
from rowcall.models.registry import instance
from rowcall.tensors import listed

# A scorer calls whichever method the file names, so it is accepted only where no prediction calls it.
_SCORERS = "sklearn.metrics._scorer"
# The classes that a .skops file may hold beyond those that skops trusts, by module.
_TRUSTED = {
    # skops distrusts trees only because their indices are followed unchecked. They are checked here.
    "sklearn.tree._tree": ["Tree"],
    "sklearn.ensemble._hist_gradient_boosting.predictor": ["TreePredictor"],
    # These hold plain data, and other objects that must be trusted themselves.
    "numpy": ["dtype"],
    "sklearn.calibration": ["_CalibratedClassifier", "_SigmoidCalibration", "_TemperatureScaling"],
    "sklearn.compose._column_transformer": ["make_column_selector"],
    "sklearn.model_selection._search_successive_halving": ["HalvingGridSearchCV", "HalvingRandomSearchCV"],
    "sklearn.neural_network._stochastic_optimizers": ["AdamOptimizer", "SGDOptimizer"],
    "sklearn.utils._bunch": ["Bunch"],
    "sklearn.utils._metadata_requests": ["MetadataRequest", "MethodMetadataRequest"],
    _SCORERS: ["_Scorer", "_PassthroughScorer", "_CurveScorer"],
}
_QUICK_AND_ROW_BY_ROW = (
    *("pipeline", "compose", "preprocessing", "impute._base", "feature_selection", "decomposition._pca"),
    *(
        "linear_model",
        "naive_bayes",
        "discriminant_analysis",
        "neural_network._multilayer",
        "tree",
        "ensemble",
    ),
    *("calibration", "isotonic", "frozen", "model_selection", "multiclass", "multioutput"),
)
_LIBRARIES = {
    "sklearn",
    "imblearn",
    "numpy",
    "scipy",
    "pandas",
    "pyarrow",
    "builtins",
    "collections",
    "copyreg",
    "functools",
    "_loss",
}

# Attributes that only training uses. A user's metric in one of them is no part of the model's answers.
_FOR_TRAINING = {
    *("scoring", "scorer_", "_curve_scorer", "score_func", "eval_metric", "callbacks", "refit", "memory"),
    *("cv", "cv_results_", "param_grid", "param_distributions"),
}


def read(data: bytes, path: Path) -> Any:
    try:
        return _from_skops(data, path) if path.suffix.lower() == ".skops" else joblib.load(io.BytesIO(data))
    except RowcallError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load {path}: {type(error).__name__}: {error}{_remedy(error)}") from error


def _remedy(error: Exception) -> str:
    """A pickle names its classes and functions, and does not hold them."""
    if isinstance(error, ModuleNotFoundError):
        return (
            f". Install the package that has {error.name!r} or, if it is your own module, put its folder on "
            "PYTHONPATH, as in PYTHONPATH=. for the current folder"
        )
    if isinstance(error, AttributeError) and "__main__" in str(error):
        return (
            ". It was defined in the script that saved the file. Move it to a module, import it from there, "
            "save the model again, and put that module's folder on PYTHONPATH"
        )
    return ""


def parts_of(estimator: object) -> list[Any]:
    """Every object, class and function that a pickle of it would hold, apart from plain values.

    What a known estimator keeps only for training is left out.
    """
    parts: dict[int, Any] = {}

    class Visitor(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            if type(part) in (str, int, float) or isinstance(part, np.generic):
                return None
            parts[id(part)] = part
            is_leaf = isinstance(part, type | FunctionType | BuiltinFunctionType | np.ufunc)
            return "" if is_leaf or (isinstance(part, np.ndarray) and not part.dtype.hasobject) else None

        def reducer_override(self, part: Any) -> Any:
            if not (isinstance(part, BaseEstimator) and is_known_code(part)):
                return NotImplemented
            return list, ([value for name, value in vars(part).items() if name not in _FOR_TRAINING],)

    Visitor(SimpleNamespace(write=len)).dump(estimator)
    return list(parts.values())


def own_copy(estimator: Any) -> Any:
    """The caller may go on training theirs."""
    for part in parts_of(estimator) if "catboost" in sys.modules else ():
        if instance("catboost", "CatBoost")(part) and part.is_fitted() and part.get_text_feature_indices():
            booster_of(part)  # it refuses a model whose copy would end the process
    return copy.deepcopy(estimator)


def library_versions(parts: list[Any]) -> dict[str, str]:
    """Those of the boosting libraries and imbalanced-learn, if any of the parts is from them."""
    used = {*LIBRARIES, "imblearn"} & set(map(_package_of, parts))
    return {name: sys.modules[name].__version__ for name in sorted(used)}


def is_row_by_row(part: object) -> bool:
    """Whether it is known code, and applies no function that could look at a whole column."""
    functions = (getattr(part, name, None) for name in ("func", "inverse_func"))
    return is_known_code(part) and all(isinstance(f, np.ufunc) or not callable(f) for f in functions)


def is_quick_and_row_by_row(part: object) -> bool:
    """Whether it is no estimator, a booster, or from a module whose estimators take each row alone.

    Others read their batch, as `NMF` and `IterativeImputer` do, or take so long that checks cost little.
    """
    is_listed = type(part).__module__.removeprefix("sklearn.").startswith(_QUICK_AND_ROW_BY_ROW)
    return is_row_by_row(part) and (
        is_listed or not isinstance(part, BaseEstimator) or _package_of(part) != "sklearn"
    )


def is_known_code(part: object) -> bool:
    """Whether it is from a library that keeps no state while it predicts."""
    return is_library_code(part) or _package_of(part) in LIBRARIES


def is_library_code(part: object) -> bool:
    """Whether its code is scikit-learn's, imbalanced-learn's, or that of the libraries under them."""
    return _package_of(part) in _LIBRARIES


def _package_of(part: object) -> str:
    owner = part if hasattr(part, "__qualname__") and hasattr(part, "__module__") else type(part)
    return (owner.__module__ or "builtins").partition(".")[0]


def _from_skops(data: bytes, path: Path) -> Any:
    import skops.io  # it imports all of scikit-learn

    if not data:
        raise ModelError(f"cannot load {path}: it is empty")
    trusted = [f"{module}.{name}" for module, names in _TRUSTED.items() for name in names] + _training_tools()
    if untrusted := [name for name in skops.io.get_untrusted_types(data=data) if name not in trusted]:
        raise ModelError(
            f"{path} holds types that skops does not trust: {listed(untrusted)}. If you do, load it with "
            "skops.io.load(..., trusted=[...]) in a Python file, and name that as file.py:name"
        )
    parts = parts_of(estimator := skops.io.loads(data, trusted=trusted))
    if any(getattr(part, "__module__", None) == _SCORERS for part in parts):
        raise ModelError(f"cannot load {path}: it predicts with a scorer, which may call any method")
    if not all(map(_has_sound_trees, parts)):
        raise ModelError(f"cannot load {path}: one of its trees points outside its nodes or its columns")
    return estimator


def _training_tools() -> list[str]:
    """The splitters and the metrics that a search or a selector keeps. They only compute on arrays."""
    from sklearn import feature_selection, metrics, model_selection

    tools = [
        *(each for each in vars(model_selection).values() if hasattr(each, "get_n_splits")),
        *(metrics.get_scorer(name)._score_func for name in metrics.get_scorer_names()),
        *(metrics.fbeta_score, metrics.cohen_kappa_score, metrics.mean_pinball_loss),
        *(each for each in vars(feature_selection).values() if isinstance(each, FunctionType)),
    ]
    return [f"{tool.__module__}.{tool.__name__}" for tool in tools]


def _has_sound_trees(part: Any) -> bool:
    """Whether the trees that it walks itself lead down to a leaf, through columns that it has."""
    own = getattr(part, "__dict__", {})
    members = own.get("estimators_")
    # Gradient boosting keeps its trees in an array, and walks them without asking their estimators.
    for owner in (part, *(members.flat if isinstance(members, np.ndarray) else ())):
        if (tree := getattr(owner, "__dict__", {}).get("tree_")) is not None and hasattr(tree, "feature"):
            left = tree.children_left
            if not _is_sound(left != -1, left, tree.children_right, tree.feature, own["n_features_in_"]):
                return False
    for tree in (tree for stage in own.get("_predictors", ()) for tree in stage):
        nodes = tree.nodes
        splits = nodes["is_leaf"] == 0
        bitsets = nodes["bitset_idx"][splits & (nodes["is_categorical"] != 0)]
        if (bitsets >= len(tree.raw_left_cat_bitsets)).any() or not _is_sound(
            splits, nodes["left"], nodes["right"], nodes["feature_idx"], own["n_features_in_"]
        ):
            return False
    return True


def _is_sound(splits: Any, left: Any, right: Any, column: Any, columns: int) -> bool:
    here, count = np.arange(len(splits)), len(splits)
    sound = (here < left) & (left < count) & (here < right) & (right < count)
    return bool(count and (sound & (column >= 0) & (column < columns))[splits].all())
