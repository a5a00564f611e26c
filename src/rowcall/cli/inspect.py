"""`rowcall inspect`"""

import json
from typing import TYPE_CHECKING, Annotated, Any

from rowcall.cli.groups import ConfigFlags
from rowcall.cli.options import AsJson, ModelName, load_named
from rowcall.cli.stdout import require_stdout
from rowcall.models.config import LoadOptions, ModelConfig
from rowcall.text import printable

if TYPE_CHECKING:
    from rowcall.models.description import Description, Method


def inspect(
    *,
    model: ModelName,
    as_json: AsJson = False,
    config: Annotated[ModelConfig, ConfigFlags(LoadOptions)],
) -> None:
    """Show a model's signature, fingerprint and size, and whether its rows are independent."""
    from rowcall.models.description import describe

    require_stdout()
    description = describe(load_named(model, config).model)
    if as_json:
        print(json.dumps(_facts(description), indent=2, default=lambda label: label.item()))
    else:
        fingerprint, size = description.default.fingerprint, description.default.traits.size_bytes
        print(printable(model), lines_of(description), f"  fingerprint  {fingerprint or 'none'}", sep="\n")
        print("  size         " + ("unknown" if size is None else f"{size:,} bytes"))


def lines_of(description: "Description") -> str:
    """Each method's signature, then the classes and the verdict of the natural one, as indented lines."""
    lines, classes, verdict = [], description.natural.classes, description.natural.verdict
    for method in description.methods:
        lines += [("method", method.name)] * (len(description.methods) > 1)
        lines += [("input", str(spec)) for spec in method.signature.inputs]
        lines += [("output", str(spec)) for spec in method.signature.outputs]
    if classes is not None:
        more = f" and {len(classes) - 12:,} more" if len(classes) > 12 else ""
        names = [repr(name) if "," in name else name for name in map(str, classes[:12])]
        lines.append(("classes", ", ".join(names) + more))
    lines.append(("rows", f"{'undecided' if verdict.word == 'auto' else verdict.word}: {verdict.reason}"))
    if form := description.default.traits.form:
        lines.append(("runs on", form))
    if record := description.default.traits.optimization:
        lines += [("optimized", record.summary), *(("candidate", str(trial)) for trial in record.trials)]
    return "\n".join(f"  {label:<13}{printable(text)}" for label, text in lines)


def _facts(description: "Description") -> dict[str, Any]:
    natural, default = description.natural, description.default
    methods = {each.name: {**_tensors(each), "fingerprint": each.fingerprint} for each in description.methods}
    return {
        **_tensors(natural),
        "classes": natural.classes,
        "fingerprint": default.fingerprint,
        "size_bytes": default.traits.size_bytes,
        "independence": natural.verdict.word,
        "reason": natural.verdict.reason,
        **({"runs_on": default.traits.form} if default.traits.form else {}),
        **({"methods": methods} if len(methods) > 1 else {}),
        **({"optimization": record.to_dict()} if (record := default.traits.optimization) else {}),
    }


def _tensors(method: "Method") -> dict[str, Any]:
    sides = {"inputs": method.signature.inputs, "outputs": method.signature.outputs}
    return {
        side: [{"name": s.name, "dtype": s.type_name, "shape": s.shape} for s in specs]
        for side, specs in sides.items()
    }
