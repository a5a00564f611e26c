"""`rowcall inspect`"""

import json
from typing import TYPE_CHECKING, Annotated, Any

from rowcall.cli.groups import ConfigFlags
from rowcall.cli.options import AsJson, ModelName, load_named
from rowcall.cli.stdout import require_stdout
from rowcall.models.config import LoadOptions, ModelConfig
from rowcall.text import printable as printable

if TYPE_CHECKING:
    from rowcall.models.model import Model


def inspect(
    *,
    model: ModelName,
    as_json: AsJson = False,
    config: Annotated[ModelConfig, ConfigFlags(LoadOptions)],
) -> None:
    """Show a model's signature, fingerprint and size, and whether its rows are independent."""
    require_stdout()
    loaded = load_named(model, config).model
    if as_json:
        print(json.dumps(_facts(loaded), indent=2, default=lambda label: label.item()))
    else:
        size = "unknown" if loaded.traits.size_bytes is None else f"{loaded.traits.size_bytes:,} bytes"
        print(printable(model), describe(loaded), sep="\n")
        print(f"  fingerprint  {loaded.fingerprint or 'none'}\n  size         {size}")


def describe(model: "Model") -> str:
    """The signature, the classes and the verdict, as indented lines."""
    from rowcall.models.model import verdict_of

    lines = [("input", str(spec)) for spec in model.signature.inputs]
    lines += [("output", str(spec)) for spec in model.signature.outputs]
    if raw := model.signatures.get("raw"):
        lines += [("raw input", str(spec)) for spec in raw.inputs]
        lines += [("raw output", str(spec)) for spec in raw.outputs]
    if model.classes is not None:
        more = f" and {len(model.classes) - 12:,} more" if len(model.classes) > 12 else ""
        names = [repr(name) if "," in name else name for name in map(str, model.classes[:12])]
        lines.append(("classes", ", ".join(names) + more))
    verdict = verdict_of(model)
    lines.append(("rows", f"{'undecided' if verdict.word == 'auto' else verdict.word}: {verdict.reason}"))
    if record := model.traits.optimization:
        lines += [("optimized", record.summary), *(("candidate", str(trial)) for trial in record.trials)]
    return "\n".join(f"  {label:<13}{printable(text)}" for label, text in lines)


def _facts(model: "Model") -> dict[str, Any]:
    from rowcall.models.model import verdict_of

    sides = {"inputs": model.signature.inputs, "outputs": model.signature.outputs}
    verdict = verdict_of(model)
    return {
        **{
            side: [{"name": s.name, "dtype": s.type_name, "shape": s.shape} for s in sides[side]]
            for side in sides
        },
        "classes": None if model.classes is None else list(model.classes),
        "fingerprint": model.fingerprint,
        "size_bytes": model.traits.size_bytes,
        "independence": verdict.word,
        "reason": verdict.reason,
        **({"optimization": record.to_dict()} if (record := model.traits.optimization) else {}),
    }
