"""`rowcall split`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

import rowcall
from rowcall.cli.groups import ConfigFlags
from rowcall.cli.terminal import unwind_on_sigterm
from rowcall.errors import InvalidInput
from rowcall.models.config import ModelConfig


def split(
    *,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An .onnx file, or hf://owner/repo/file.onnx.")
    ],
    more: Annotated[list[str] | None, typer.Argument(metavar="TENSOR", hidden=True)] = None,
    to: Annotated[Path, typer.Option("--to", "-o", metavar="DIR", help="The folder to write.")],
    stages: Annotated[int | None, typer.Option(metavar="N", help="How many stages to make.")] = None,
    at: Annotated[
        list[str] | None, typer.Option(metavar="TENSOR...", help="End a stage at each of these tensors.")
    ] = None,
    by: Annotated[Literal["size", "time"], typer.Option(help="What to balance.")] = "size",
    config: Annotated[ModelConfig, ConfigFlags("outputs", "independence")],
    example: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A few real rows (.npy or .npz), to time and check the stages on."),
    ] = None,
) -> None:
    """Cut an ONNX model into stages that can run on different devices and hosts."""
    from rowcall.models.example_file import read_example

    if more and not at:
        raise InvalidInput(f"expected one MODEL, got also {' '.join(more)}")
    unwind_on_sigterm()
    report = rowcall.split(
        model,
        to=to,
        stages=stages,
        at=[*(at or ()), *(more or ())],
        by=by,
        outputs=config.outputs,
        independence=config.independence,
        example=example and read_example(example),
    )
    print(report)
    print(f"Wrote {to}. Edit {to / 'plan.json'}, or give --place STAGE=DEVICE, to move a stage.")
