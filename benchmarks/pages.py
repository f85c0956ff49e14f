"""Writes a benchmark's figures into the manual, as the table below the comment <!-- name -->."""

import re
from collections.abc import Callable
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def _change(page: str, name: str, edit: Callable[[list[str]], list[str]]) -> None:
    path, marker = DOCS / f"{page}.md", f"<!-- {name} -->\n"
    before, after = path.read_text().split(marker)
    old = re.findall(r"\A(?:\|.*\n)*", after)[0]
    new = "".join(f"{line}\n" for line in edit(old.splitlines()))
    path.write_text(before + marker + new + after.removeprefix(old))


def write_table(page: str, name: str, table: str) -> None:
    print(table, flush=True)
    _change(page, name, lambda _: table.splitlines())


def write_row(page: str, name: str, label: str, *cells: str) -> None:
    """Replaces the row with that label, or adds it."""
    start = f"| {label} |"
    row = f"{start} {' | '.join(cells)} |"
    print(row, flush=True)

    def edit(lines: list[str]) -> list[str]:
        replaced = [row if line.startswith(start) else line for line in lines]
        return replaced if row in replaced else [*replaced, row]

    _change(page, name, edit)
