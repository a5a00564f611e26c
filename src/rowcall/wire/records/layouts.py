"""Other layouts of rows, as records."""

import base64
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.tensors import Signature, listed
from rowcall.tensors.column_order import SAVED_INDEX, doubtful_feature, out_of_order


def only_key(document: Any, forms: Collection[str], optional: Collection[str]) -> str:
    """Which of the `forms` a request has."""
    keys = [key for key in document if key not in optional] if type(document) is dict else []
    if len(keys) != 1 or keys[0] not in forms:
        raise InvalidInput(f"expected a JSON object with one of {listed(forms)}, got {listed(keys[:9])}")
    return str(keys[0])


def from_instances(instances: Any, signature: Signature) -> list[Any]:
    """Each is a record, the value of the only input, or a list with a value for each input in order."""
    if type(instances) is not list:
        raise InvalidInput(f"expected a list of rows, got {instances!r:.40}")
    names = [spec.name for spec in signature.inputs]
    one_value = len(names) == 1 and signature.inputs[0].shape == (None,)
    records = []
    for number, instance in enumerate(instances):
        if type(instance) is dict and not _is_binary(instance, signature):
            records.append(instance)
        elif len(names) == 1 and not (one_value and type(instance) is list):
            records.append({names[0]: instance})
        else:
            records.append(_record(names, instance, number))
    return records


def from_inputs(inputs: Any, signature: Signature) -> list[Any]:
    """A list of values for each input, by name. A model's only input needs no name."""
    if type(inputs) is not dict or _is_binary(inputs, signature):
        if len(signature.inputs) != 1 or (type(inputs) is list and inputs and type(inputs[0]) is dict):
            return from_instances(inputs, signature)
        inputs = {signature.inputs[0].name: inputs}
    if signature.takes_whole or list not in map(type, inputs.values()):
        return [inputs]
    lengths = {name: len(values) if type(values) is list else None for name, values in inputs.items()}
    first = next(name for name, length in lengths.items() if length is not None)
    for name, length in lengths.items():
        if length != lengths[first]:
            raise InvalidInput(
                f"field {name!r:.80}: expected a list of {lengths[first]}, as in {first!r:.80}"
            )
    return [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]


def from_table(
    columns: Sequence[Any], rows: Sequence[Any], signature: Signature, keep: Sequence[str]
) -> list[Any]:
    """A data frame. It is one matrix if the model's only input is that, and no column has its name."""
    names = list(map(str, columns))
    if len(set(names)) < len(names):
        raise InvalidInput(f"expected each column once, got {listed(names)}")
    records = [_record(names, row, number) for number, row in enumerate(rows)]
    (first, *others) = signature.inputs
    if not others and first.name not in names and first.shape != (None,) and not first.column.by_name:
        kept = [name for name in names if name in keep]
        features = [name for name in names if name not in keep and not SAVED_INDEX.fullmatch(name)]
        if order := first.column.matrix_order(features):
            features = list(order)
        elif doubtful := doubtful_feature(features, features):
            raise InvalidInput(
                f"the column {doubtful!r:.80} looks like an identifier or a label, and the model does not "
                "know its columns' names. Leave it out, or, if it is a feature, send the rows as 'inputs'"
            )
        elif pair := out_of_order(features):
            raise InvalidInput(
                f"the order of the columns is in doubt, since {pair[0]!r} comes before {pair[1]!r}. Send "
                "them in the order of their numbers, or as 'inputs', without names and in the model's order"
            )
        return [{first.name: [r[n] for n in features], **{n: r[n] for n in kept}} for r in records]
    return records


def with_bytes(records: list[Any], names: Collection[str], text_of: Callable[[Any], Any]) -> list[Any]:
    """Decodes base64 in the named fields. `text_of` gives the encoded text in a value, or None."""

    def decoded(value: Any) -> Any:
        if type(value) is list:
            return list(map(decoded, value))
        text = text_of(value)
        return base64.b64decode("".join(text.split()), validate=True) if type(text) is str else value

    for name in names:
        for number, record in enumerate(records):
            try:
                if type(record) is dict and name in record:
                    record[name] = decoded(record[name])
            except ValueError as error:
                raise InvalidInput(f"record {number}, field {name!r}: expected base64: {error}") from None
    return records


def _is_binary(value: dict[str, Any], signature: Signature) -> bool:
    return len(value) == 1 and "b64" in value and all(spec.name != "b64" for spec in signature.inputs)


def _record(names: Sequence[str], row: Any, number: int) -> dict[str, Any]:
    if type(row) not in (list, tuple) or len(row) != len(names):
        came = f"{len(row)} values" if type(row) is list else f"{row!r:.40}"
        raise InvalidInput(f"record {number}: expected one value for each of {listed(names)}, got {came}")
    return dict(zip(names, row, strict=True))
