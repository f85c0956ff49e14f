"""Installs packages from conda-forge into a folder, on a machine that has no conda.

Each package's licence is copied to FOLDER/licenses/PACKAGE.
Usage: conda_forge.py FOLDER PACKAGE...
"""

import asyncio
import shutil
import sys
from pathlib import Path

import rattler


async def install(folder: Path, packages: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, folder, show_progress=False)
    for path in folder.glob("conda-meta/*.json"):
        record = rattler.PrefixRecord.from_path(path)
        licences = Path(record.extracted_package_dir, "info/licenses")
        if licences.is_dir():
            shutil.copytree(licences, folder / "licenses" / record.name.source, dirs_exist_ok=True)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]).absolute(), sys.argv[2:]))
