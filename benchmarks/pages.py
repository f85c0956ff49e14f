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


def read_rows(page: str, name: str) -> list[list[str]]:
    table = (DOCS / f"{page}.md").read_text().split(f"<!-- {name} -->\n")[1].partition("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def write_table(page: str, name: str, table: str) -> None:
    print(table, flush=True)
    _change(page, name, lambda _: table.splitlines())


def write_row(page: str, name: str, label: str, *cells: object) -> None:
    """Replaces the row with that label, or adds it."""
    start = f"| {label} |"
    row = f"{start} {' | '.join(map(str, cells))} |"
    print(row, flush=True)

    def edit(lines: list[str]) -> list[str]:
        replaced = [row if line.startswith(start) else line for line in lines]
        return replaced if row in replaced else [*replaced, row]

    _change(page, name, edit)


def write_rate(name: str, label: str, passed: int, total: int, left_out: str) -> None:
    write_row("accuracy", name, label, f"{passed} of {total}", f"{passed / total:.1%}", left_out)
