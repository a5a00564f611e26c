"""Which of a model's signatures a job's columns feed."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import Selector
from rowcall.jobs.job import Inputs, Job
from rowcall.jobs.row_signature import RowSignature
from rowcall.loading import Owned, is_owned, open_model
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.tensors.methods import RAW
from rowcall.tensors.select_signature import first_that_fits


def form_for(
    model: Model, schema: pa.Schema, inputs: Inputs, label: Selector | None, by: Selector | None
) -> Model:
    """The model itself whenever the columns fit it, and otherwise its raw form."""
    if (raw := model.methods.get(RAW)) is None:
        return model
    if isinstance(inputs, Mapping):  # the rest may be another model's, and the job refuses unknown ones
        own = {spec.name for signature in model.signatures.values() for spec in signature.inputs}
        inputs = {name: columns for name, columns in inputs.items() if name in own}

    def columns_of(form: Model) -> ColumnMap:
        return ColumnMap(schema, RowSignature(form).signature, inputs=inputs, label=label, by=by)

    return first_that_fits(columns_of, model, raw)[0]


def form_for_job(model: Model, job: Job[Any, Any], schemas: Iterable[pa.Schema]) -> Model:
    """The first data set decides."""
    return form_for(model, next(iter(schemas)), job.inputs, job.label, getattr(job, "by", None))


def open_form(source: object, job: Job[Any, Any], schemas: Iterable[pa.Schema]) -> Model | Owned:
    """What to give to the job's engine."""
    form = form_for_job(open_model(source, ModelConfig()), job, schemas)
    return Owned(form) if is_owned(source) else form
