"""plan.json: the stages, where each runs, and what is known of the whole model."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from rowcall.device import Device
from rowcall.errors import InvalidInput, ModelError
from rowcall.models.model import Model, fingerprint_of, verdict_of
from rowcall.models.names import PLAN
from rowcall.models.verdict import Verdict
from rowcall.tensors import Signature, TensorSpec, listed

FORMAT = 1

_FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]  # in the plan's own folder
_Digest = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
_DTYPES = {
    *("bool", "str", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


class Stage(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: _FileName
    device: str
    timeout: Annotated[float, Meta(gt=0)] | None = None
    inputs: list[str]
    outputs: list[str]
    sha256: dict[_FileName, _Digest]  # of its ONNX file and its external weights

    @property
    def file(self) -> str:
        return f"{self.name}.onnx"

    def fingerprint(self, kind: str, *facts: str) -> str:
        """What its files have as a model of their own, on this kind of device. `facts` are its options."""
        names = [self.file, *sorted(self.sha256.keys() - {self.file})]
        digests = b"".join(bytes.fromhex(self.sha256[name]) for name in names)
        return fingerprint_of(digests, "onnx", kind, None, *facts)


class Tensor(Struct, forbid_unknown_fields=True):
    name: str
    dtype: str
    shape: list[int | None] | None


class Whole(Struct, kw_only=True, forbid_unknown_fields=True):
    """What the stages cannot tell: each sees only a part of the graph."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    classes: list[int | float | str] | None
    independence: Literal["auto", "independent", "coupled"]
    reason: str
    declared: bool
    random: bool
    row_for_row: bool
    row_by_row: bool  # it was exported for one row, and takes no more

    @classmethod
    def of(cls, model: Model, *, row_by_row: bool) -> "Whole":
        verdict, sides = verdict_of(model), (model.signature.inputs, model.signature.outputs)
        inputs, outputs = (
            [Tensor(s.name, s.dtype.name, None if s.shape is None else list(s.shape)) for s in side]
            for side in sides
        )
        return cls(
            inputs=inputs,
            outputs=outputs,
            classes=None if model.classes is None else list(model.classes),
            independence=verdict.word,  # type: ignore[arg-type]
            reason=verdict.reason,
            declared=verdict.declared,
            random=verdict.random,
            row_for_row=verdict.row_for_row,
            row_by_row=row_by_row,
        )

    def signature(self) -> Signature:
        sides = (self.inputs, self.outputs)
        return Signature(*([TensorSpec(t.name, t.dtype, t.shape) for t in side] for side in sides))

    def verdict(self) -> Verdict:
        return Verdict(self.independence, self.reason, self.random, self.row_for_row, self.declared)


class Plan(Struct, forbid_unknown_fields=True):
    format: int
    stages: list[Stage]
    model: Whole


def read(folder: Path) -> Plan:
    path = folder / PLAN
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_each_once)
        found = document.get("format") if isinstance(document, dict) else None
        if isinstance(found, int) and found != FORMAT:
            raise InvalidInput(f"it has format {found}, and this rowcall reads format {FORMAT}")
        plan = msgspec.convert(document, Plan)
        _check(plan)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        near = error.doc.splitlines()[error.lineno - 1 : error.lineno]
        raise ModelError(
            f"{path} is not JSON: {error}" + "".join(f": {n.strip()[:80]!r}" for n in near)
        ) from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ModelError(f"{path}: {error}") from None
    return plan


def write(plan: Plan, folder: Path) -> None:
    text = json.dumps(msgspec.to_builtins(plan), indent=2, ensure_ascii=False)
    # A shape on one line, for the reader's sake. A JSON string holds no line break, so none is touched.
    text = re.sub(r"\[\n[\s\d,nul]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    (folder / PLAN).write_text(text + "\n", encoding="utf-8")


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
        raise InvalidInput(f"{listed(repeated)} is given twice in one object")
    return dict(pairs)


def _check(plan: Plan) -> None:
    for tensor in (*plan.model.inputs, *plan.model.outputs):
        if tensor.dtype not in _DTYPES:
            raise InvalidInput(f"tensor {tensor.name!r}: unknown dtype {tensor.dtype!r}")
    known = {spec.name for spec in plan.model.signature().inputs}
    names = [stage.name for stage in plan.stages]
    if not names or len(set(names)) < len(names):
        raise InvalidInput(f"expected stages of different names, got {listed(names)}")
    for stage in plan.stages:
        if stage.file not in stage.sha256:
            raise InvalidInput(
                f"{stage.name}: expected {stage.file} under sha256, got {listed(stage.sha256)}"
            )
        if missing := [name for name in stage.inputs if name not in known]:
            raise InvalidInput(f"{stage.name} takes {listed(missing)}, which no earlier stage gives")
        known.update(stage.outputs)
        try:
            Device.parse(stage.device)
        except InvalidInput as error:
            raise InvalidInput(f"{stage.name}: {error}") from None
    made = {name for stage in plan.stages for name in stage.outputs}
    if missing := [tensor.name for tensor in plan.model.outputs if tensor.name not in made]:
        raise InvalidInput(f"no stage gives the output {listed(missing)}")
