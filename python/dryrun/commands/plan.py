"""`dryrun plan`."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import click

from dryrun import messages, session
from dryrun.commands import run
from dryrun.errors import SetupError
from dryrun.job.program import Program
from dryrun.reports.outputs import Outputs
from dryrun.search import limit, table

# Starts the notes in which the planned job describes itself.
NOTE = "Planned job: "
_PROGRAM = "dryrun.commands.planned_program"


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--mode", type=_choice("train", "lora", "inference"), default="train")
@click.option(
    "--batch",
    type=click.IntRange(1, 2**16),
    default=1,
    metavar="N",
    help="Sequences at once, on each card or tensor-parallel group.",
)
@click.option(
    "--length",
    type=click.IntRange(2, 2**24),
    metavar="N",
    help="Tokens in a sequence. Default: 2048, or the model's limit if that is less.",
)
@click.option(
    "--dtype",
    type=_choice("bf16", "fp16", "fp32", "bfloat16", "float16", "float32"),
    default="bf16",
    help="Of the weights, their gradients and AdamW's state.",
)
@click.option(
    "--mixed-precision", is_flag=True, help="Train fp32 weights, and only compute in --dtype."
)
@click.option("--checkpointing", is_flag=True, help="Recompute each layer's activations.")
@click.option(
    "--sharding",
    type=_choice("none", "fsdp", "tp"),
    help="How to spread over cards. Default: fsdp, or tp (tensor parallelism) for inference.",
)
@click.option("--lora-rank", type=click.IntRange(1, 4096), default=16, metavar="N")
@click.option(
    "--max-cards",
    type=click.IntRange(1, 2**16),
    default=1024,
    metavar="N",
    help="Powers of two up to N are tried.",
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    default=["910b3", "910b4", "910c", "a100-80gb"],
    metavar="NAME|FILE",
    help="Repeat it to compare cards. Output files describe the first.",
)
@run.stack_option
@run.overlay_option
@click.option("--margin", metavar="SIZE", help="Headroom that a fit must leave.")
@click.option("--json", "json_path", metavar="FILE", type=Path, help="Write the report as JSON.")
@click.option("--html", metavar="FILE", type=Path, help="Write the report as one offline page.")
def plan(
    devices: tuple[str, ...],
    max_cards: int,
    stack: str | None,
    overlays: tuple[str, ...],
    margin: str | None,
    json_path: Path | None,
    html: Path | None,
    **recipe: Any,
) -> int:
    """Say which cards, and how many, fit a model.

    MODEL is a Hugging Face name, a config.json or a folder that has one. No weights are read.
    """
    _complete(recipe)
    inputs = [recipe["model"], str(Path(recipe["model"], "config.json")), *devices, *overlays]
    outputs = Outputs.checked(json_path, None, None, html, inputs=inputs)
    most = 1 if recipe["sharding"] == "none" else max_cards
    program = Program.python("-m", _PROGRAM, json.dumps(recipe))
    counts = [1 << power for power in range(most.bit_length())]
    options = session.Options(margin=margin, stack=stack, overlays=overlays)
    answers = limit.search(limit.Question(program, options, limit.CARDS, counts), devices, outputs)
    status = limit.exit_status(answers)
    if status == 1:
        click.echo(answers[0].output, err=True)
    reports = [messages.Report.FromString(answer.report) for answer in answers]
    for note in reports[0].notes:
        if note.startswith(NOTE):
            click.echo(note.removeprefix(NOTE))
    click.echo(f"\n{table.render(answers)}")
    findings = (
        f"On {report.device}: {each.message}" for report in reports for each in report.findings
    )
    for line in dict.fromkeys(findings):
        click.echo(line)
    return status


def _complete(recipe: dict[str, Any]) -> None:
    trains = recipe["mode"] != "inference"
    recipe["sharding"] = recipe["sharding"] or ("fsdp" if trains else "tp")
    if trains and recipe["sharding"] == "tp":
        raise SetupError("--sharding tp is for --mode inference; train with fsdp")
    if not trains and (recipe["checkpointing"] or recipe["mixed_precision"]):
        raise SetupError("--checkpointing and --mixed-precision are for training")
    for package in ("torch", "transformers", *(["peft"] if recipe["mode"] == "lora" else [])):
        if importlib.util.find_spec(package) is None:
            raise SetupError(f"plan needs the {package} package; install it")
