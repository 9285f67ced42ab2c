"""Which files are named for a held-out split."""

import re
from itertools import takewhile

from wdsprep.recipe.schema import Source
from wdsprep.sources.formats.sniffing import document_of

_HELD_OUT = r"(?:dev)?test(?:ing|s)?|eval(?:uation)?|val(?:id|idation)?|dev|h[eo]ld[-_]?out"
_SPLIT_NAME = re.compile(rf"(?<![a-z])(?:(?P<held_out>{_HELD_OUT})|train(?:ing)?)(?:set|data)?(?![a-z])")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


def held_out_files(source: Source, paths: list[str]) -> list[str]:
    """The last split's name in a path decides, as in sem-eval/train.jsonl. Folders that all share say nothing."""
    steps = [path.split("/") for path in paths]
    folders_by_depth = zip(*(each[:-1] for each in steps), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, folders_by_depth)))
    return [
        path for path, each in zip(paths, steps, strict=True) if _is_held_out(source, path, "/".join(each[shared:]))
    ]


def _is_held_out(source: Source, path: str, own_part: str) -> bool:
    folder, _, name = _WORD_START.sub("_", own_part).lower().rpartition("/")
    if document_of(source, path) == "file" and not _SPLIT_NAME.fullmatch(name.partition(".")[0]):
        name = ""  # It tells what the document is about, as blood-test.md does.
    found = list(_SPLIT_NAME.finditer(f"{folder}/{name}"))
    return bool(found and found[-1]["held_out"])
