"""Which of a model's methods a job's columns feed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rowcall.data.columns.arrow_types import element, is_text
from rowcall.data.columns.names import ColumnNames, Selector
from rowcall.data.columns.select_columns import holds_strings, is_numeric
from rowcall.errors import Option
from rowcall.jobs.job import Inputs, Job
from rowcall.models.model import Model
from rowcall.optimizers.explain import explaining
from rowcall.tensors.methods import choices_among, method_named


def method_for_columns(
    model: Model, schema: pa.Schema, inputs: Inputs, label: Selector | None, by: Selector | None
) -> Model:
    """The one that `inputs` names, else the one that the columns name, else the first of their kind."""
    if len(choices := choices_among({name: each.signature for name, each in model.methods.items()})) == 1:
        return model
    specs = [spec for each in choices.values() for spec in each.inputs]
    names, known = ColumnNames(schema.names), {spec.name for spec in specs}
    columns: Mapping[str | None, Sequence[str]]
    if inputs is not None and not isinstance(inputs, Mapping):
        columns = {None: names.select(inputs, Option("inputs"))}
    # Other names may be those of the model with which this one is compared.
    elif given := {name: selector for name, selector in (inputs or {}).items() if name in known}:
        columns = {name: names.select(selector, Option("inputs")) for name, selector in given.items()}
    else:
        labels = () if label is None else names.select(label, Option("label"))
        groups = () if by is None else names.select(by, Option("by"))
        free = [field for field in schema if field.name not in labels]
        # Text, such as an id or a file's name, is no file. Beside numbers it must not take the job from them.
        if all(spec.dtype.kind != "U" for spec in specs) and any(map(is_numeric, free)):
            free = [field for field in free if not is_text(element(field.type)[0]) or is_numeric(field)]
        input_of = {
            column: spec.name
            for name, column in names.match(list(known)).items()
            for spec in specs
            if spec.name == name
            and (spec.dtype.kind == "U" or spec.is_string == holds_strings(schema.field(column)))
        }
        columns = {
            input_of.get(field.name, f"column {field.name}"): [field.name]
            for field in free
            if field.name in input_of or field.name not in groups
        }
    is_string = {name: any(holds_strings(schema.field(each)) for each in columns[name]) for name in columns}
    return model.methods[method_named(choices, is_string)]


def method_for_job(model: Model, job: Job[Any, Any], schemas: Iterable[pa.Schema]) -> Model:
    """The first data set decides."""
    if job.explains:
        return explaining(model)
    return method_for_columns(model, next(iter(schemas)), job.inputs, job.label, getattr(job, "by", None))
