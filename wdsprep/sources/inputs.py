"""Finding every source's files, and everything that is wrong with them that shows before any long work."""

from collections.abc import Iterable

import xxhash

from train_io.storage import is_local
from wdsprep.recipe.schema import Recipe, Source
from wdsprep.sources import limits
from wdsprep.sources.access import open_stored
from wdsprep.sources.columns import require_columns
from wdsprep.sources.formats.tokens import token_layout
from wdsprep.sources.listing import list_files
from wdsprep.sources.mapping import load_map
from wdsprep.sources.sniffing import suffix_of
from wdsprep.sources.templates import parse_templates
from wdsprep.sources.types import InputFile, Inputs


def find_inputs(recipe: Recipe, *, download: bool = True) -> dict[str, Inputs]:
    """The files of each source. Without `download`, Hub files that are not in the cache are left to be streamed."""
    code = {}
    for name, source in recipe.sources.items():
        parse_templates(recipe, name)
        code[name] = load_map(source.map, name).code if source.map else b""
    inputs = {}
    for name, source in recipe.sources.items():
        files = list_files(name, source)
        _check_first_file(recipe, name, files)
        inputs[name] = Inputs(files, _fingerprint(_identities(source, files), code[name]))
    return inputs


def _check_first_file(recipe: Recipe, name: str, files: list[InputFile]) -> None:
    source = recipe.sources[name]
    if first := next((file for file in files if file.size), None):
        if source.tokens:
            token_layout(source, first)
        else:
            require_columns(recipe, name, first)


def _identities(source: Source, files: list[InputFile]) -> Iterable[str]:
    by_content = sum(file.size for file in files if is_local(file.url)) <= limits.HASHED_SOURCE_BYTES
    for file in files:
        version = _content_hash(source, file) if by_content and is_local(file.url) else file.stamp
        yield f"{suffix_of(file.url)} {version}"  # The extension decides how the bytes are read.


def _content_hash(source: Source, file: InputFile) -> str:
    digest = xxhash.xxh3_128()
    with open_stored(source, file) as stream:
        while chunk := stream.read(min(file.size, 1 << 18)):
            digest.update(chunk)
    return digest.hexdigest()


def _fingerprint(identities: Iterable[str], code: bytes) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(identities).encode(errors="backslashreplace") + b"\0" + code)
