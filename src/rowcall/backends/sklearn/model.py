"""A fitted scikit-learn estimator or pipeline, run as it is."""

import hashlib
import importlib
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import sklearn
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from rowcall.backends.boosters import model as boosters
from rowcall.backends.boosters.libraries import kind_of
from rowcall.backends.fingerprint_texts import estimator_text
from rowcall.backends.kinds import TabularModel
from rowcall.backends.sklearn import files, load_checks
from rowcall.backends.sklearn.input_schema import schema_of
from rowcall.backends.sklearn.input_table import InputTable
from rowcall.backends.sklearn.outputs import EstimatorOutputs
from rowcall.backends.unseen import ANY_SPELLING, UnseenCategories
from rowcall.checks.probe import SUBJECTS, probe
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, call, set_verdict
from rowcall.models.model_files import ModelFiles
from rowcall.models.registry import is_booster
from rowcall.models.traits import Traits
from rowcall.models.verdict import UNDECIDED, Verdict
from rowcall.tensors import Signature, Tensors, TensorSpec, cast, row_count, take_rows
from rowcall.tensors.spec import specs_of

_WORTH_JOBS = 1024  # rows. For fewer, starting `n_jobs` threads or processes takes longer than the work
_MOST_TRIED = 64  # inputs that are tried one by one for missing values


def load(source: Any, options: ModelConfig) -> Model:
    if not isinstance(source, Path):
        return SklearnModel(source, options)
    file = ModelFiles(source)
    estimator = files.read(data := file.read(source.name), source)
    if is_booster(estimator):
        options.allow(source, ("check_spelling",))
        return boosters.load(estimator, options, file)
    return SklearnModel(estimator, options, file, len(data))


class SklearnModel(TabularModel):
    """One worker by default: small batches hold the GIL, so a second would only halve their size."""

    traits = Traits(trusted_io=True, takes_categorical=True, platform="sklearn")

    def __init__(
        self,
        estimator: Any,
        options: ModelConfig,
        file: ModelFiles | None = None,
        size: int | None = None,
        inputs: Sequence[TensorSpec] | None = None,
    ) -> None:
        """`inputs` are those that its files declare, in the place of the user's signature."""
        inputs = options.signature.inputs if options.signature else inputs
        self._name = str(file.path) if file else type(estimator).__name__
        self.traits = replace(self.traits, size_bytes=size, files=file.paths() if file else ())
        if not hasattr(estimator, "fit"):  # scikit-learn's message would quote it, and it may be data
            raise ModelError(
                f"{self._name} holds a {type(estimator).__name__}, not an estimator. Load it in Python, and "
                "give rowcall the model in it, or a function that calls it"
            )
        try:
            check_is_fitted(estimator)
            estimator = estimator if self.traits.files else files.own_copy(estimator)
            parts = files.parts_of(estimator)
        except Exception as error:
            raise ModelError(f"cannot use {self._name} as a fitted estimator: {error!s:.300}") from error
        if (output := sklearn.get_config()["transform_output"]) != "default":  # only this thread has it
            for step in (part for part in parts if isinstance(part, TransformerMixin)):
                vars(step).setdefault("_sklearn_output_config", {}).setdefault("transform", output)
        # scikit-learn's estimators keep no state while they predict. Of other code nothing is known.
        library_code = all(map(files.is_known_code, parts))
        self.thread_safe = library_code and all(
            getattr(p, "booster", None) != "gblinear" for p in parts if kind_of(p)
        )
        if self.thread_safe and kind_of(estimator) and hasattr(estimator, "n_jobs"):
            # A booster's bare wrapper runs as its own file does: on one thread in each of several workers.
            with suppress(AttributeError):  # the pickle of an older version may lack a parameter
                estimator.set_params(n_jobs=1)
                self.concurrency = boosters.default_workers()
        self._version, self._libraries = sklearn.__version__, files.library_versions(parts)
        self.estimator, self.unseen = estimator, UnseenCategories(self._name, {})
        self._has_jobs = not library_code or any(getattr(part, "n_jobs", None) for part in parts)
        self.outputs = EstimatorOutputs(estimator, parts)
        functions = [getattr(part, "func", None) for part in parts]
        self.table = InputTable(schema := schema_of(estimator, inputs, options.example), functions)
        with warnings.catch_warnings(action="ignore"):  # they would be about rows that nobody sent
            real = None if options.example is None else self.table.rows_of(options.example)
            rows, sample = self._first_run(real, is_declared=inputs is not None)
            self.classes, self.trial_rows = self.outputs.classes(sample), take_rows(rows, slice(64))
            self.traits = replace(self.traits, example=take_rows(rows, [0]))
            with suppress(RowcallError):
                self._compute(typical := self.table.typical_row())
                self.traits = replace(self.traits, example=typical)
            if inputs is None:
                self._keep_small_types(rows)
                real = real and self.table.rows_of(options.example)  # now in the types that are kept
            self._describe(sample, options)
            set_verdict(self, verdict := self._examine(rows, parts))
            if real is not None and not verdict.random:
                load_checks.check_example(self.outputs, schema, options.example, self.table.build(real))
        self.unseen = UnseenCategories(  # only now that no rows are made up
            self._name, self.table.known, self.table.spellers, check_spelling=options.check_spelling
        )
        self.traits = replace(
            self.traits,
            counters=self.unseen.counters,
            check_hits=partial(_count_unseen, self.unseen, self.table),  # a bound method would be a cycle
            is_regressor="prediction" in sample,
        )
        # A pickle names other code without holding it, so there the file's bytes do not decide the answers.
        if library_code and (digest := file.whole_digest() if file else self._wrapper_digest()):
            facts = estimator_text(
                self._version, self.table.fingerprint_text, self.signature.outputs, self._libraries
            )
            facts += ANY_SPELLING * (not options.check_spelling)
            self.fingerprint = hashlib.sha256(digest + facts.encode()).hexdigest()

    def run(self, inputs: Tensors) -> Tensors:
        if not (rows := row_count(inputs)) and self.traits.example:  # estimators refuse an empty batch
            return take_rows(self.run(self.traits.example), slice(0))
        computed, outputs = self._compute(inputs), {}
        for spec in self.signature.outputs:
            array = computed[spec.name]
            try:
                if not (array.dtype.hasobject and spec.dtype.kind == "U"):  # strings are checked already
                    array = cast(array, spec.dtype, f"output {spec.name!r}")
            except InvalidInput as error:
                raise ModelError(str(error)) from None
            # Some drop the row axis of a single row.
            outputs[spec.name] = array[None] if rows == 1 and array.ndim < len(spec.shape or ()) else array
        self.count_unseen(inputs)
        return outputs

    def count_unseen(self, inputs: Tensors) -> None:
        _count_unseen(self.unseen, self.table, inputs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for module, version in {"sklearn": state["_version"], **state["_libraries"]}.items():
            if (here := importlib.import_module(module).__version__) != version:
                library = module.replace("sklearn", "scikit-learn")
                raise ModelError(
                    f"{state['_name']} was loaded with {library} {version}, and this process has {here}: "
                    "install the same version"
                )
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<scikit-learn model {self._name}>"

    def _wrapper_digest(self) -> bytes | None:
        """For a booster's wrapper. The bytes of other objects differ from one process to the next."""
        if not (kind := kind_of(wrapper := self.estimator)):
            return None
        facts = repr((type(wrapper), wrapper.get_params(), self.classes))
        return hashlib.sha256(kind.bytes_of(wrapper) + facts.encode()).digest()

    def _compute(self, inputs: Tensors) -> Tensors:
        # joblib's setting is the thread's own, and overrides the estimator's `n_jobs` without changing it.
        is_small = self._has_jobs and row_count(inputs) < _WORTH_JOBS
        jobs = joblib.parallel_config("sequential") if is_small else nullcontext()
        try:
            with jobs:
                return self.outputs(self.table.build(inputs))
        except RowcallError:
            raise
        except ValueError as error:  # how scikit-learn refuses input. Lines of advice on training follow
            self.table.refuse_unseen(inputs)
            cause = str(error).strip().partition("\n")[0]
            raise InvalidInput(f"the estimator refused the input: {cause}") from error
        except Exception as error:
            raise ModelError(f"the estimator raised {type(error).__name__}: {error}") from error

    def _first_run(self, example: Tensors | None, *, is_declared: bool) -> tuple[Tensors, Tensors]:
        """Rows that it runs, made up if it accepts those, and its outputs for them."""
        table, real = self.table, None if example is None else (example, self._compute(example))
        for _ in range(2):
            for style in range(3):
                try:
                    return (rows := table.made_up_rows(style)), self._compute(rows)
                except RowcallError as error:
                    failure = error
            if real:
                return real
            if is_declared or "dtype" not in str(failure):
                break
            table.narrow()
        raise InvalidInput(
            f"{self._name} ran none of the rows that were made up for it ({failure}): load it with ",
            Option("example"),
            ", a few real rows",
        )

    def _keep_small_types(self, rows: Tensors) -> None:
        """Unless the estimator refuses float32, as some do that were trained on float64."""
        if names := self.table.computed_on():
            self.table.keep_small_types(names)
            try:
                self._compute(rows | {name: rows[name].astype("float32") for name in names})
            except RowcallError:
                self.table.keep_small_types([])

    def _describe(self, sample: Tensors, options: ModelConfig) -> None:
        self.table.allow_missing(self._inputs_taking_missing())
        specs = specs_of(sample)
        signature = Signature(self.table.specs, specs.values())
        if options.signature is not None:
            names = signature.select(spec.name for spec in options.signature.outputs)
            for spec in options.signature.outputs:
                if not spec.fits(sample[spec.name].shape) or spec.is_string != specs[spec.name].is_string:
                    raise InvalidInput(
                        Option("signature"), f": the estimator gives {specs[spec.name]}, not {spec}"
                    )
            specs = {spec.name: spec for spec in options.signature.outputs}
            signature = Signature(signature.inputs, [specs[name] for name in names])
        self.outputs.wanted = signature.select(options.outputs)
        self.signature = Signature(signature.inputs, [specs[name] for name in self.outputs.wanted])

    def _inputs_taking_missing(self) -> list[str]:
        """The inputs in which it may accept a missing value. An estimator's tags do not cover pipelines."""
        gaps, row = self.table.missing_row(), self.traits.example or {}

        def accepts(changes: Tensors) -> bool:
            with suppress(RowcallError):
                return bool(self._compute(row | changes))
            return False

        # Where one try cannot speak for each column, the estimator judges the rows as they come.
        if len(gaps) > _MOST_TRIED or any(gap.size > 1 for gap in gaps.values()) or accepts(gaps):
            return list(gaps)
        return [name for name, gap in gaps.items() if accepts({name: gap})]

    def _examine(self, rows: Tensors, parts: list[Any]) -> Verdict:
        for part in parts:
            guesses = type(part).__name__ == "DummyClassifier" and part.strategy in ("stratified", "uniform")
            if guesses or getattr(part, "sample_posterior", None) is True:
                return Verdict(
                    "coupled", f"it is random: {type(part).__name__} draws its answers", True, True
                )
        plain = all(map(files.is_row_by_row, parts))
        if not plain and (
            filled := load_checks.fills_from_others(self._compute, rows, self.table.missing_row())
        ):
            return filled
        found = None
        if row_count(rows) > SUBJECTS:
            subjects = take_rows(rows, slice(SUBJECTS))
            neighbours = take_rows(rows, slice(SUBJECTS, 2 * SUBJECTS))
            with suppress(RowcallError):
                found = probe(partial(call, self), subjects, neighbours, kind="trial")
        # A tree may give all made-up rows one answer, which shows nothing. scikit-learn checks the property.
        is_listed = all(map(files.is_quick_and_row_by_row, parts))
        if plain and (found is None or (is_listed and found.word == "independent")):
            others = " and boosters" if any(map(kind_of, parts)) else ""
            reason = f"it is made of scikit-learn's own estimators{others}"
            return Verdict("independent", reason, by_construction=is_listed)
        return found or UNDECIDED


def _count_unseen(unseen: UnseenCategories, table: InputTable, inputs: Tensors) -> None:
    unseen.count(table.columns(inputs))
