"""`dryrun plan`."""

import dataclasses
import importlib.util
import json
from pathlib import Path
from typing import Any

import click

from dryrun import messages, session
from dryrun.commands import plan_layouts, plan_serving, run
from dryrun.errors import SetupError
from dryrun.job.program import Program
from dryrun.planning.deployment import Engine
from dryrun.reports.outputs import Outputs
from dryrun.search import limit, table

# Starts the notes in which the planned job describes itself.
NOTE = "Planned job: "
_PROGRAM = "dryrun.commands.planned_program"
_IMPORTS = ("torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils")
_NOT_WITH_CARDS = "mode batch dtype mixed_precision checkpointing sharding lora_rank max_cards"
_FOR_SERVING = "load ttft tpot utilization batched_tokens"
_NOT_FOR_SERVING = """global_batch tokens mixed_precision checkpointing sharding lora_rank max_cards
    margin"""
_ABOVE_ZERO = click.FloatRange(0, min_open=True)


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option(
    "--cards",
    type=click.IntRange(1, 2**16),
    metavar="N",
    help="Find how best to train or serve on N cards, rather than the fewest cards.",
)
@click.option(
    "--global-batch",
    type=click.IntRange(1, 2**24),
    metavar="N",
    help="With --cards: sequences in a step. Default: 4 for each card.",
)
@click.option(
    "--tokens",
    callback=plan_layouts.parse_tokens,
    metavar="COUNT",
    help="With --cards: tokens to train on, such as 300B, to give the days.",
)
@click.option(
    "--mode",
    type=_choice("train", "lora", "inference", "serve"),
    default="train",
    help="inference is transformers' generate(), and serve is an engine such as vLLM.",
)
@click.option(
    "--batch",
    type=click.IntRange(1, 2**16),
    default=1,
    metavar="N",
    help="Sequences at once, on each card or tensor-parallel group. Serving: 256.",
)
@click.option(
    "--length",
    type=click.IntRange(2, 2**24),
    metavar="N",
    help="Tokens in a sequence. Default: up to 2048. Serving: the model's limit.",
)
@click.option(
    "--dtype",
    type=_choice("bf16", "fp16", "fp32", "bfloat16", "float16", "float32", "w8a8"),
    default="bf16",
    help="The type of the weights, gradients and AdamW's state. w8a8 is for serving.",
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
@click.option(
    "--lora-rank",
    type=click.IntRange(1, 4096),
    default=16,
    metavar="N",
    help="With --mode lora: the adapters' rank.",
)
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
    help="Repeat it to compare cards; files describe the first. --cards and serving take one.",
)
@run.load_option
@click.option(
    "--ttft",
    type=_ABOVE_ZERO,
    metavar="MS",
    help="Serving: the target for the median time to the first token.",
)
@click.option(
    "--tpot",
    type=_ABOVE_ZERO,
    metavar="MS",
    help="Serving: the target for the median time for each later token.",
)
@click.option(
    "--utilization",
    type=click.FloatRange(0, 1, min_open=True),
    default=Engine.utilization,
    help="Serving: the share of each card that the engine takes.",
)
@click.option(
    "--batched-tokens",
    type=click.IntRange(1, 2**24),
    default=Engine.batched_tokens,
    metavar="N",
    help="Serving: the most tokens in one step.",
)
@run.stack_option
@run.overlay_option
@click.option("--margin", metavar="SIZE", help="Headroom that a fit must leave.")
@click.option("--json", "json_path", metavar="FILE", type=Path, help="Write the report as JSON.")
@click.option("--html", metavar="FILE", type=Path, help="Write the report as one offline page.")
def plan(
    cards: int | None,
    global_batch: int | None,
    tokens: float | None,
    devices: tuple[str, ...],
    max_cards: int,
    stack: str | None,
    overlays: tuple[str, ...],
    margin: str | None,
    json_path: Path | None,
    html: Path | None,
    **recipe: Any,
) -> int:
    """Say how many cards fit a model or, with --cards, how best to train or serve it on them.

    MODEL is a Hugging Face name, a config.json or a folder that has one. No weights are read.
    """
    inputs = [recipe["model"], str(Path(recipe["model"], "config.json")), *devices, *overlays]
    outputs = Outputs.checked(json_path, None, None, html, inputs=inputs)
    options = session.Options(margin=margin, stack=stack, overlays=overlays)
    serving = {name: recipe.pop(name) for name in _FOR_SERVING.split()}
    if recipe["mode"] == "serve":
        _check_options_for_serving(devices, recipe["dtype"])
        options = dataclasses.replace(options, device=devices[0], load=serving.pop("load"))
        targets = plan_serving.Targets(serving.pop("ttft"), serving.pop("tpot"))
        serving["is_quantised"] = recipe["dtype"] == "w8a8"
        serving["sequences"] = recipe["batch"] if "batch" in _given() else Engine.sequences
        model, length = recipe["model"], recipe["length"]
        return plan_serving.plan(model, cards, length, serving, targets, options, outputs)
    _refuse(_FOR_SERVING, "needs --mode serve")
    if recipe["dtype"] == "w8a8":
        raise SetupError("--dtype w8a8 needs --mode serve")
    if cards is not None:
        _check_options_for_layouts(devices)
        options = dataclasses.replace(options, device=devices[0])
        model, length = recipe["model"], recipe["length"]
        return plan_layouts.plan(model, cards, global_batch, length, tokens, options, outputs)
    if global_batch or tokens:
        raise SetupError("--global-batch and --tokens need --cards")
    _complete(recipe)
    most = 1 if recipe["sharding"] == "none" else max_cards
    program = Program.python("-m", _PROGRAM, json.dumps(recipe))
    counts = [1 << power for power in range(most.bit_length())]
    question = limit.Question(
        program, options, limit.CARDS, counts, may_overlap=True, imports=_IMPORTS
    )
    answers = limit.search(question, devices, outputs)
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


def _given() -> set[str]:
    context = click.get_current_context()
    default = click.core.ParameterSource.DEFAULT
    return {name for name in context.params if context.get_parameter_source(name) is not default}


def _refuse(names: str, reason: str) -> None:
    if given := _given().intersection(names.split()):
        raise SetupError(f"--{min(given).replace('_', '-')} {reason}")


def _check_options_for_serving(devices: tuple[str, ...], dtype: str) -> None:
    _refuse(_NOT_FOR_SERVING, "does not go with --mode serve")
    if dtype.endswith("32"):
        raise SetupError("--mode serve takes 16-bit weights, or --dtype w8a8")
    if "devices" in _given() and len(devices) > 1:
        raise SetupError("--mode serve plans for one --device")


def _check_options_for_layouts(devices: tuple[str, ...]) -> None:
    context, given = click.get_current_context(), _given()
    for name in _NOT_WITH_CARDS.split():
        if name in given and context.params[name] not in ("train", "bf16", "bfloat16"):
            raise SetupError(
                f"--{name.replace('_', '-')} does not go with --cards, which plans full training "
                "in bfloat16 and chooses the rest"
            )
    if "devices" in given and len(devices) > 1:
        raise SetupError("--cards plans for one --device")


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
