"""Writes docs/reference.md from the commands' own definitions."""

from pathlib import Path

import click

from dryrun import cli

PAGE = Path(__file__).parent.parent / "docs/reference.md"
HEAD = """# Options and variables

`python scripts/reference.py` writes this page from the code. `dryrun COMMAND --help` prints the
same options. A SIZE is written as `56GiB`, `56g` (the same) or `56GB`.
[pytest's options](ci.md#pytest) are on another page.
"""
VARIABLES = {
    "DRYRUN_DEVICE": "The card, without `--device`.",
    "DRYRUN_STACK": "The [software stack](cards.md#the-software-stack), without `--stack`.",
    "DRYRUN_CACHE_DIR": "Where the compiled device is kept. Default: `~/.cache/npu-dryrun`.",
    "DRYRUN_FILE_PROTECTION": "`python` chooses [the Python layer](files.md#the-python-layer).",
    "MS_SIMULATION_LEVEL": "Makes `import dryrun` [start a dry run](values.md#starting-a-dry-run).",
    "ASCEND_RT_VISIBLE_DEVICES": "The cards that a program finds. Without it there is one.",
    "CUDA_VISIBLE_DEVICES": "The same, on an NVIDIA card.",
    "PYTORCH_NPU_ALLOC_CONF": "The settings of [the allocator](cards.md#the-allocator).",
    "PYTORCH_CUDA_ALLOC_CONF": "The same, on an NVIDIA card.",
    "TASK_QUEUE_ENABLE": "2 gives workspaces an allocator of their own.",
    "HCCL_BUFFSIZE": "The size of [a group's buffers](clusters.md#memory), in MiB.",
    "CXX": "The compiler that builds the device.",
}
INTERNAL = ("DRYRUN_JOB", "DRYRUN_RANK", "DRYRUN_PARENT", "DRYRUN_FILES", "DRYRUN_COMPUTE_LIMIT")


def option_row(option: click.Option) -> str:
    facts = option.to_info_dict()
    value = option.metavar or "|".join(facts["type"].get("choices", ()))
    name = " ".join(filter(None, [", ".join(option.opts), "" if option.is_flag else value]))
    default = facts["default"]
    shown = ", ".join(default) if isinstance(default, list) else str(default or "")
    cells = (f"`{name}`", shown, option.help or "")
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def section(command: click.Command) -> str:
    context = click.Context(command, info_name=command.name)
    usage = " ".join(["dryrun", str(command.name), *command.collect_usage_pieces(context)])
    paragraphs = [" ".join(each.split()) for each in (command.help or "").split("\n\n")]
    parts = [f"## `dryrun {command.name}`", f"`{usage}`", *paragraphs]
    if rows := [option_row(each) for each in command.params if isinstance(each, click.Option)]:
        parts.append("\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows]))
    return "\n\n".join(parts)


def page() -> str:
    rows = "\n".join(f"| `{name}` | {meaning} |" for name, meaning in VARIABLES.items())
    internal = ", ".join(f"`{name}`" for name in INTERNAL)
    parts = [
        HEAD.rstrip(),
        *map(section, sorted(cli.dryrun.commands.values(), key=lambda each: each.name != "run")),
        f"## Variables\n\n| Variable | Meaning |\n|---|---|\n{rows}",
        f"A dry run sets these for its own processes, so leave them alone: {internal}.\n",
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
