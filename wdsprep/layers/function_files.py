"""The files that decide a function's outputs, by their content: a job that starts again often has them elsewhere."""

import ast
import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from train_io.format.checksums import FileHasher
from wdsprep.user_modules import is_in_a_library


def content_checksum(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, FileHasher).hexdigest()


def checksums_of(noted: Iterable[str]) -> set[str]:
    """Of the files that were noted, and of the neighbours that those may import later."""
    found, waiting = set[Path](), list(map(Path, noted))
    while waiting:
        path = waiting.pop()
        if path not in found and path.is_file() and path.stat().st_size:
            found.add(path)
            if path.suffix == ".py" and not is_in_a_library(str(path)):
                waiting += _imported_neighbours(path)
    return set(map(content_checksum, found))


def _imported_neighbours(module: Path) -> Iterator[Path]:
    """Wherever the import stands, as within a branch that only later rows take. Some of the paths do not exist."""
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    parts = [*package, *alias.name.split(".")]
                    for count in range(1, len(parts) + 1):
                        path = module.parent.joinpath(*parts[:count])
                        yield from (path / "__init__.py", Path(f"{path}.py"))
