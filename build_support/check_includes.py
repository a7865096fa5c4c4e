"""This module checks that the includes in native/ follow the order of its folders, with no cycle.

Run it as `python -m build_support.check_includes`.
"""

import graphlib
import re
import sys
from pathlib import Path, PurePosixPath

# A file may include files of its own folder, and of the folders that are listed before it.
FOLDERS = (
    *("base", "memory", "device", "table", "request", "wire", "executor", "engine"),
    *("search", "calls", "lanes", "dense"),
    *("cpu/common", "cpu/read", "cpu/write", "cpu/search", "cpu/dense", "cpu"),
    *("cuda/common", "cuda/read", "cuda/write", "cuda/search"),
    *("cuda/dense/common", "cuda/dense/kernels", "cuda/dense/libraries", "cuda/dense", "cuda"),
    "bindings",
)

_INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])([^">]+)', re.MULTILINE)


def _project_includes(path: Path, root: Path) -> list[str]:
    found = _INCLUDE.findall(path.read_text(encoding="utf-8"))
    return [header for quote, header in found if quote == '"' or (root / header).is_file()]


def find_problems(root: Path) -> list[str]:
    """Return a message for each include under `root` that breaks a rule."""
    includes = {
        path.relative_to(root).as_posix(): _project_includes(path, root)
        for path in sorted(root.rglob("*"))
        if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    }
    folders = {file: str(PurePosixPath(file).parent) for file in includes}
    if unlisted := sorted({*folders.values()} - {*FOLDERS}):
        return [f"{folder}/ is not in FOLDERS of check_includes.py" for folder in unlisted]

    problems = []
    for file, headers in includes.items():
        for header in headers:
            if header not in includes:
                problems.append(f"{file} includes {header}, which is not a path from native/")
            elif FOLDERS.index(folders[header]) > FOLDERS.index(folders[file]):
                order = f"{folders[header]}/ comes after {folders[file]}/"
                problems.append(f"{file} includes {header}, but {order}")
            elif file.startswith("cuda/") and header.startswith("cpu/"):
                problems.append(f"{file} includes {header}, which belongs to the other backend")
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        problems.append("these includes form a cycle: " + " -> ".join(reversed(error.args[1])))
    return problems


if __name__ == "__main__":
    sys.exit("\n".join(find_problems(Path(__file__).parents[1] / "native")) or None)
