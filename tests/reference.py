"""`python -m tests.reference` writes docs/reference/ from the code. A test checks that it is current."""

import inspect
import re
from pathlib import Path

import typer

import rowcall
from rowcall import cli, errors
from rowcall.models.config import ModelConfig, declarations
from rowcall.server.apis import ROUTES
from rowcall.server.rollout.settings import KEYS, CanaryRule, PromotionRule

FOLDER = Path(__file__).parent.parent / "docs/reference"
WITH_METHODS = "Engine", "Metric", "Model", "Report"
WITHOUT_CALL = "Metric", "Model", "Report", "Traits"
ENGINE = "../engine.md"
# The pages that describe these names' options, so that their docstrings need not stand here too.
TOPICS = dict.fromkeys(("predict", "evaluate", "compare"), "files") | {
    "load": "models",
    "optimize": "optimize",
    "split": "splitting",
    "Cache": "cache",
    "Engine": "engine",
}
CANARY, PROMOTE = (", ".join(f"`{key}`" for key in r.__struct_fields__) for r in (CanaryRule, PromotionRule))
# The keys that have no flag, and so no help.
OTHER_KEYS = {
    "threshold": "Of two classes, give the positive one from this probability up, as `predict` does.",
    "positive": "For `threshold`: that class. The default is the second.",
    "scores": "For `threshold`: `logits`, if the scores are those.",
    "output": "For `threshold`: the output of scores, if there are several.",
    "classes": "For `threshold`: what to call the two classes.",
    "keep": "Fields of a record that pass through, to the reply and the capture.",
    "signature": "`{ inputs = [...], outputs = [...] }`, with each tensor as "
    '`{ name = "x", dtype = "float32", shape = [-1, 4] }`.',
    "api_key": "For a [remote model](../models.md#remote-models): its key.",
    "timeout": "For a remote model: the seconds that a call may take.",
    "balance": f"For [the `inplace` mode]({ENGINE}), which a server does not have.",
    "max_run": f"With `processes`: the seconds until [a run counts as hung]({ENGINE}#worker-processes).",
    "default_version": "The version that answers when none is named. [default: the highest]",
    "shadow": "A version that gets a copy of the requests, and whose answers are only compared.",
    "canary": f"A version that gets a share of the requests: a table of {CANARY}.",
    "promote": f"When the newest version takes over: a table of {PROMOTE}.",
}


def table(head, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def plain(text):
    """Help is plain text, in which Markdown must see no emphasis and no tags."""
    return re.sub(r"([*<])", r"\\\1", " ".join(text.split()))


def commands():
    root = typer.main.get_command(cli.app)
    found = {name: c for name, c in root.commands.items() if name != "cache"}
    found |= {f"cache {name}": c for name, c in root.commands["cache"].commands.items()}
    yield (
        "# Commands\n\n`MODEL` is [anything that `load` takes](../models.md), and `DATA` is "
        "[a file, a folder, a glob or a URI](../data.md#sources).\n"
        "The options that several commands have stand [once, at the end](#options-of-several-commands)."
    )
    users = {}
    for name, command in found.items():
        for option in (each for each in command.params if each.param_type_name == "option"):
            spelled, text = option.get_help_record(typer.Context(command))
            users.setdefault((f"`{spelled.replace(' range>', '>')}`", plain(text)), []).append(name)
    for name, command in found.items():
        usage = " ".join(command.collect_usage_pieces(typer.Context(command)))
        yield f"## {name}\n\n`rowcall {name} {usage}`\n\n{plain(command.help)}"
        if own := [row for row, names in users.items() if names == [name]]:
            yield table(["Option", "Meaning"], own)
    yield "## Options of several commands"
    for names in dict.fromkeys(tuple(names) for names in users.values() if len(names) > 1):
        yield f"### {', '.join(names)}"
        yield table(["Option", "Meaning"], [row for row in users if tuple(users[row]) == names])


def call(name, function):
    """Without the annotations, which an editor shows better."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    parameters = [p for p in parameters if p.name != "self" and not p.name.startswith("_")]
    return f"`{name}{inspect.Signature(parameters)}`"


def python():
    yield (
        "# The Python API\n\nA keyword means what [the flag of that name](commands.md) does, and `help()` "
        "describes each one.\n[`rowcall.metrics`](../metrics.md) and "
        "[`rowcall.graph`](../splitting.md) are\ndescribed with their topics, and so are "
        "[a model's attributes and traits](../models.md#your-own-model)."
    )
    for module in (rowcall, rowcall.spark):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if (value := getattr(module, name)).__module__ == errors.__name__:
                continue
            yield f"## {module.__name__}.{name}"
            if name not in WITHOUT_CALL:
                yield call(name, value)
            text = inspect.getdoc(value)
            if module is rowcall and name in TOPICS:
                text = f"{text.splitlines()[0]} See [{TOPICS[name]}.md](../{TOPICS[name]}.md)."
            yield text
            if name in WITH_METHODS:
                methods = [(n, m) for n, m in vars(value).items() if inspect.isfunction(m) and n[0] != "_"]
                yield table(
                    ["Method", "Meaning"], [(call(n, m), " ".join(m.__doc__.split())) for n, m in methods]
                )
    kinds = [e for e in vars(errors).values() if inspect.isclass(e) and issubclass(e, errors.RowcallError)]
    rows = [
        (f"`{e.__name__}`", ", ".join(f"`{b.__name__}`" for b in e.__bases__), e.__doc__.split("\n")[0])
        for e in kinds
    ]
    yield f"## rowcall.errors\n\n{table(['Error', 'A kind of', 'Meaning'], rows)}"


def routes():
    yield (
        "# HTTP routes\n\nA part in square brackets may be left out. A running server describes each body, "
        "with its models' own fields,\nat `/openapi.json`. [Serving](../serving.md) has the formats, errors "
        "and limits, and [gRPC](../grpc.md) its own calls."
    )
    for title, public in (("Behind the API key", False), ("Without the key", True)):
        paths = {}
        for route in (each for each in ROUTES if each.public == public):
            paths.setdefault(route.summary, []).append(f"`{route.method} {route.path}`")
        yield f"## {title}"
        yield table(["Route", "For"], [(", ".join(same), summary) for summary, same in paths.items()])


def config():
    yield (
        "# rowcall.toml\n\n`rowcall serve --config rowcall.toml` reads one table for each model, named "
        "`[models.NAME]`. Paths are relative\nto the file. "
        "[Operations](../operations.md#options-for-each-model) has an example."
    )
    rows = [
        (
            "`source`",
            "A model, a folder, a bucket or `models:/NAME`. Without it, the command line gives the model.",
        ),
        ("`allow_code`", "Whether the source's pickles and MLflow models may load."),
    ]
    declared = declarations(ModelConfig)
    yield table(
        ["Key", "Meaning"], rows + [(f"`{k}`", OTHER_KEYS[k]) for k in declared if not declared[k].flag]
    )
    flags = ", ".join(f"`{key}`" for key in declared if declared[key].flag)
    yield f"These keys override [the flag of the same name](commands.md#serve): {flags}."
    yield "These keys steer [a rollout](../rollout.md). A version is a number, or an alias of the registry."
    yield table(["Key", "Meaning"], [(f"`{key}`", OTHER_KEYS[key]) for key in KEYS])


def pages():
    note = "<!-- `make reference` writes this page from the code. -->"
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([note, *page()]) + "\n"
        for page in (commands, python, routes, config)
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)
