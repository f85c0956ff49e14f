"""Which names of torch_npu, torch.npu and torchair a project uses, and which of them a dry run has.

    python benchmarks/names.py CHECKOUT...

The project is read and not run. A name counts if the project imports it or reads it as an
attribute; one that it only asks for with hasattr or getattr, or assigns itself, does not.
"""

import argparse
import ast
import importlib
import inspect
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import dryrun

ROOTS = ("torch_npu.", "torch.npu.", "torchair.", "torch.ops.npu.", "torch.ops.atb.")
OPERATOR = re.compile(r"torch\.ops\.|torch_npu\.(_?npu_|atb\b|op_plugin\b)")
TEST_FOLDERS = {"test", "tests", "tests_extend"}


def imports(tree: ast.AST) -> Iterator[tuple[str, str, str]]:
    """Each import's local name, what that name means, and the whole name imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                first = each.name.partition(".")[0]
                yield each.asname or first, each.name if each.asname else first, each.name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for each in node.names:
                whole = f"{node.module}.{each.name}".removesuffix(".*")
                yield each.asname or each.name, whole, whole


def names_in(source: str) -> tuple[set[str], set[str]]:
    """The dotted names that are read, and those that are assigned."""
    tree = ast.parse(source)
    imported = list(imports(tree))
    meanings = {local: meaning for local, meaning, _ in imported}
    read, assigned = {whole for *_, whole in imported}, set()
    chains = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    inner = {node.value for node in chains}
    for node in chains:
        first, _, rest = ast.unparse(node).partition(".")
        if node not in inner and first in meanings and re.fullmatch(r"[\w.]+", rest):
            (read if isinstance(node.ctx, ast.Load) else assigned).add(f"{meanings[first]}.{rest}")
    return read, assigned


def names_used(checkout: Path) -> set[str]:
    read: set[str] = set()
    assigned: set[str] = set()
    for file in checkout.rglob("*.py"):
        source = file.read_text(errors="replace")
        is_test = TEST_FOLDERS.intersection(file.relative_to(checkout).parts)
        if not is_test and re.search("npu|torchair|atb", source):
            try:
                found = names_in(source)
            except SyntaxError:
                print(f"  cannot read {file}")
                continue
            read |= found[0]
            assigned |= found[1]
    return {
        re.sub(r"^torch_npu\.npu\.", "torch.npu.", name)
        for name in read - assigned
        if name.startswith(ROOTS)
    }


def exists(name: str) -> bool:
    first, *parts = name.split(".")
    found = importlib.import_module(first)
    for part in parts:
        try:
            if inspect.ismodule(found) and not hasattr(found, part):
                found = importlib.import_module(f"{found.__name__}.{part}")
            else:
                found = getattr(found, part)
        except (AttributeError, ImportError):
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkouts", nargs="+", type=Path, metavar="CHECKOUT")
    checkouts = parser.parse_args().checkouts
    for checkout in checkouts:
        if not checkout.is_dir():
            parser.error(f"{checkout} is not a folder")
    warnings.simplefilter("ignore", SyntaxWarning)
    with dryrun.simulate():
        for checkout in checkouts:
            print(checkout.resolve().name)
            used = names_used(checkout)
            operators = set(filter(OPERATOR.match, used))
            for kind, names in (("operators", operators), ("other names", used - operators)):
                missing = sorted(name for name in names if not exists(name))
                print(f"  {kind}: {len(names) - len(missing)} / {len(names)}")
                print("".join(f"    {name}\n" for name in missing), end="")


if __name__ == "__main__":
    main()
