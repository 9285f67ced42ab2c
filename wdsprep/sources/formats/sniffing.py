"""Telling what a file holds from its name and its first bytes."""

import json
import re

from train_io.store.filesystems import is_web
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.recipe.source import Source
from wdsprep.sources import limits
from wdsprep.sources.find.access import read_small
from wdsprep.sources.formats.compression import SUFFIXES, compression_of, decompressed
from wdsprep.sources.formats.registry import FORMAT_OF_SUFFIX, FORMATS, MARKDOWN_SUFFIXES
from wdsprep.sources.formats.sniffed import SniffedFile, as_utf8, encoding_of, open_unless_held
from wdsprep.sources.types import InputFile

_HEAD_BYTES = 1 << 16
_SAVE_AS_CSV = "Save the sheet as CSV UTF-8"
_STRANGERS = {
    rb"version https://git-lfs\.": "a Git LFS pointer, not the file itself. Run git lfs pull",
    rb"PK\x03\x04(?s:.*)(\[Content_Types\]\.xml|xl/|opendocument)": f"a spreadsheet or office file. {_SAVE_AS_CSV}",
    rb"\xd0\xcf\x11\xe0": f"an old Excel spreadsheet or office file. {_SAVE_AS_CSV}",
    rb"PK\x03\x04|PK\x05\x06": "a zip archive. Unpack it",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive. Unpack it",
    rb"%PDF-\d": "a PDF. Extract its text first",
    rb"\{\\rtf1": "an RTF document. Save it as plain text",
    rb"SQLite format 3\x00": "an SQLite database. Export the table as CSV or JSONL",
    rb"\x80[\x02-\x05]": "a Python pickle, which is never loaded. Save the data in another format",
}
_ANY_STRANGER = re.compile(b"|".join(_STRANGERS))
_LONE_LINE_WITH_ROWS = re.compile(rb'(?=\s*+[^\r\n]*+\s*+\Z)\s*\{.*?": *\[ *\{')
_WEB_PAGE = re.compile(rb"(?i)\s*(<!doctype html|<html[\s>]|<\?xml[^>]*>\s*<Error>)")


def suffix_of(url: str) -> str:
    """The extension in lower case, and before any that names a compression."""
    path = url.partition("?")[0].partition("#")[0] if is_web(url) else url
    if "://" in path:  # As in zip://a.csv::s3://bucket/tables.zip
        path = path.partition("::")[0]
    name = path.rpartition("/")[2].lower().lstrip(".")  # os.path.splitext would take three times as long.
    stem, dot, extension = name.rpartition(".")
    if dot + extension in SUFFIXES:
        _, dot, extension = stem.rpartition(".")
    return dot + extension if dot else ""


def refuse_strangers(head: bytes, url: str, *, pages: bool = True) -> None:
    """Name the things that are often found in place of data."""
    if _ANY_STRANGER.match(head):
        what = next(what for magic, what in _STRANGERS.items() if re.match(magic, head))
        raise WdsprepError(f"{url} is {what}")
    if pages and _WEB_PAGE.match(head):
        raise WdsprepError(
            f"{url} is an HTML or XML page, perhaps the error page of a failed download. Fetch the raw file; "
            "or, to read pages as text, set format: text"
        )


def sniff(source: Source, file: InputFile) -> SniffedFile | None:
    """None for a file that holds nothing."""
    if source.format == "file":  # Its content is no concern of its row's.
        return SniffedFile(source, file, "file", None)
    whole = read_small(source, file) if file.size <= limits.SMALL_FILE_BYTES else None
    with open_unless_held(source, file, whole) as stored:
        head = stored.read(_HEAD_BYTES)
        if compression := compression_of(head):
            stored.seek(0)
            with decompressed(stored, compression, file.url) as stream:
                head = stream.read(_HEAD_BYTES)
    if not head:
        return None
    if _is_shard(source, file, head):
        return SniffedFile(source, file, "tar", compression, stored=whole)
    by_magic = next((name for name, format in FORMATS.items() if format.magic and head.startswith(format.magic)), None)
    format = by_magic or source.format or FORMAT_OF_SUFFIX.get(suffix_of(file.url))
    if format and FORMATS[format].magic:
        if compression:
            problem = f"a {format} file inside {compression}, so it cannot be sought in"
            raise WdsprepError(f"{file.url} is {problem}. Unpack it")
        return SniffedFile(source, file, format, None)

    encoding = encoding_of(head, source)
    text = b"".join(as_utf8([head], encoding, file.url))
    refuse_strangers(text, file.url, pages=source.format != "text")
    # Also UTF-16 with neither a mark nor a Latin letter at its start, which could pass for UTF-8.
    if not source.encoding and text.count(0) > max(1, len(text) // 50):
        raise WdsprepError(
            f"{file.url} holds binary data, not text. Remove it, or give the source an encoding, such as utf-16-le. "
            "For a row of each image, sound or other file, set format: file"
        )
    if format in ("json", "jsonl") or (format is None and text.lstrip().startswith((b'{"', b"[{"))):
        may_wrap_rows = (source.format == "json" or suffix_of(file.url) == ".json") and _LONE_LINE_WITH_ROWS.match(text)
        format = "jsonl" if _is_one_value_a_line(text.decode(errors="replace")) and not may_wrap_rows else "json"
    if format is None:
        names = ", ".join(dict.fromkeys([*FORMAT_OF_SUFFIX.values(), "file"]))
        raise RecipeError(f"cannot tell the format of {file.url} from its name. Add format: to its source: {names}")
    document = document_of(source, file.url)
    return SniffedFile(source, file, format, compression, encoding, whole, document)


def _is_shard(source: Source, file: InputFile, head: bytes) -> bool:
    """Whether to read the file as a tar. One that belongs to another kind of source, or to none, is an error."""
    is_tar = head[257:262] == b"ustar" and b"\0" in head[:265]
    if is_tar and (source.shards or source.hf):
        return True
    refuse_strangers(head, file.url, pages=source.format != "text")
    if source.shards:
        return True
    if is_tar:
        raise RecipeError(f"{file.url} is a tar archive. Unpack it; or, for WebDataset, write shards: for files:")
    if head.startswith(b"\x93NUMPY"):
        raise RecipeError(
            f"{file.url} is a NumPy array. For token ids, write tokens: for files:, and for arrays add format: file"
        )
    if compression_of(head):
        raise WdsprepError(f"{file.url} is compressed twice. Unpack it once")
    return False


def _is_one_value_a_line(head: str) -> bool:
    """False for an array, and for values spread over lines. A broken first line is only a bad row."""
    head = head.lstrip()
    lines = [line.rstrip() for line in re.split(r"[\r\n]\s*", head, maxsplit=2)]
    if head.startswith("["):  # Or lines of arrays, each of which is a bad row.
        return len(lines) > 1 and lines[0].endswith("]") and lines[1].startswith("{")
    try:
        return json.JSONDecoder().raw_decode(head)[1] <= len(lines[0])
    except (ValueError, RecursionError):
        return len(lines) < 2 or not (lines[0] == "{" or re.search(r'":\s*\[$', lines[0]))


def document_of(source: Source, url: str) -> str:
    """What a document of a text file is. Markdown's lines mean nothing alone."""
    if source.format == "file":
        return "file"
    return source.document or ("file" if suffix_of(url) in MARKDOWN_SUFFIXES else "line")
