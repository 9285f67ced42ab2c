"""Which files are named for a held-out split."""

import os
import re

from wdsprep.recipe.schema import Source
from wdsprep.sources.formats.sniffing import document_of

_HELD_OUT = r"(?:dev)?test(?:ing|s)?|eval(?:uation)?|val(?:id|idation)?|dev|h[eo]ld[-_]?out"
_SPLIT_NAME = re.compile(rf"(?<![a-z])(?:(?P<held_out>{_HELD_OUT})|train(?:ing)?)(?:set|data)?(?![a-z])")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


def held_out_files(source: Source, paths: list[str]) -> list[str]:
    """The last split's name in a path decides, as in sem-eval/train.jsonl. Folders that all share say nothing."""
    shared_folders = os.path.commonprefix(paths).rfind("/") + 1
    return [path for path in paths if _is_held_out(source, path, path[shared_folders:])]


def _is_held_out(source: Source, path: str, own_part: str) -> bool:
    folder, _, name = _WORD_START.sub("_", own_part).lower().rpartition("/")
    if document_of(source, path) == "file" and not _SPLIT_NAME.fullmatch(name.partition(".")[0]):
        name = ""  # It tells what the document is about, as blood-test.md does.
    found = list(_SPLIT_NAME.finditer(f"{folder}/{name}"))
    return bool(found and found[-1]["held_out"])
