"""Checking that a file has the columns that a recipe names."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from wdsprep.errors import RecipeError, WdsprepError, closest
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import Source
from wdsprep.sources import limits
from wdsprep.sources.column_paths import MISSING, folded, look_up, match_column, row_dicts
from wdsprep.sources.formats.parts import read_rows
from wdsprep.sources.formats.sniffing import sniff, suffix_of
from wdsprep.sources.render.mapping import apart_if_mapped, apply_map, load_map
from wdsprep.sources.render.templates import marked_paths, optional_paths, parse_templates, used_paths
from wdsprep.sources.rows import BadRow, RowBatch, excerpt
from wdsprep.sources.types import InputFile, Part

_NAMES_SHOWN = 30
_MAPPED_AT_ONCE = 16
_LONGEST_LIKELY_NAME = 60
_ROWS_COMPARED = 100
_NUMBER = re.compile(r"-?[\d.]+")
_NO_HEADER = "If the table has no header, name its columns in the source, as in columns: [label, text]."


def absent_paths(rows: RowBatch, paths: Iterable[str]) -> list[str]:
    """The paths that none of these rows has."""
    if isinstance(rows.data, list):
        return [path for path in paths if not any(_in_row(row, path) for row in rows.data)]
    try:
        return [path for path in paths if not _in_types(_types(rows.data), path)]
    except BadRow:  # `require_columns` explains it.
        return list(paths)


def true_names(recipe: Recipe, name: str, file: InputFile) -> list[str]:
    """Of the paths that templates write with a ?, those that the start of `file` has as columns, ? and all."""
    marked = absent = marked_paths(recipe, name)
    if not marked:
        return []
    count = 0
    for rows in _rows_for_templates(recipe, name, file, list(used_paths(recipe, name, marked))):
        absent = absent_paths(rows.slice(0, limits.TRUE_NAME_ROWS - count), absent)
        count += rows.count
        if not absent or count >= limits.TRUE_NAME_ROWS or isinstance(rows.data, dict):
            break
    return [path for path in marked if path not in absent]


def check_header(name: str, source: Source, file: InputFile) -> None:
    """Stop where a table's first row seems to be data and is taken for its header, or the other way round."""
    if not (source.columns or source.map):  # Then the templates' names were found in the header.
        return
    is_table = _is_table(source, file)
    if source.columns and not is_table:
        raise RecipeError(f"sources.{name}.columns names the columns of a table, and {file.url} is none. Remove it")
    if not is_table:
        return
    batches = read_rows(source, Part.whole(file), None)  # The first has the header's names, and no rows.
    rows = next(islice(batches, 1, None) if source.columns else batches, None)
    if rows is None or not isinstance(rows.data, dict):
        return
    if source.columns and (cell := _cell_like_a_name(rows.data)):
        problem = (
            f"the first row of {file.url} holds {excerpt(cell)}, which looks like a header, and with columns it is "
            "read as data. If the table has a header, remove columns and use its names."
        )
        stop_unless_allowed(source.allow, ("header", f"sources.{name}: {problem}"))
    if not source.columns and (cell := _name_like_data(rows.data)):
        problem = f"the header of {file.url} holds {excerpt(cell)}, which looks like data. {_NO_HEADER}"
        stop_unless_allowed(source.allow, ("header", f"sources.{name}: {problem}"))


def _cell_like_a_name(columns: Mapping[str, pa.Array]) -> str | None:
    """A cell of the first row that is one of the names, or a word above a column of numbers."""
    for column in columns.values():
        first, *below = [cell or "" for cell in column[:_ROWS_COMPARED].to_pylist()] or [""]
        tops_numbers = bool(below) and all(map(_NUMBER.fullmatch, below)) and not _NUMBER.fullmatch(first)
        if first and (tops_numbers or folded(first) in map(folded, columns)):
            return first
    return None


def _name_like_data(names: Iterable[str]) -> str | None:
    for place, name in enumerate(names):
        is_position = name in (str(place), str(place - 1))  # As pandas names columns.
        if (_NUMBER.fullmatch(name) and not is_position) or len(name) > _LONGEST_LIKELY_NAME:
            return name
    return None


def _is_table(source: Source, file: InputFile) -> bool:
    sniffed = sniff(source, file)
    return sniffed is not None and sniffed.format in ("csv", "tsv")


def check_columns_of(recipe: Recipe, name: str, file: InputFile) -> None:
    """`require_columns`, for the driver."""
    apart_if_mapped(recipe.sources[name], _load_and_require_columns, recipe, name, file)


def _load_and_require_columns(recipe: Recipe, name: str, file: InputFile) -> None:
    require_columns(recipe, name, file, true_names(recipe, name, file))


def require_columns(recipe: Recipe, name: str, file: InputFile, named: Collection[str]) -> None:
    """Read `file` until each used column has appeared, and raise RecipeError if one does not.

    `named` are the file's `true_names`.
    """
    source = recipe.sources[name]
    used = used_paths(recipe, name, named)
    optional = optional_paths(parse_templates(recipe, name, named).values())  # Rows may leave those keys out.
    if suffix_of(file.url) == ".json" and not source.map and not source.messages:
        _refuse_wrapped_rows(source, file, list(used))
    names: dict[str, None] = {}
    missing, size, count, searched = [path for path in used if path not in optional], 0, 0, ""
    for rows in _rows_for_templates(recipe, name, file, list(used)):
        if isinstance(rows.data, dict):
            may_lack_header = not source.columns and _is_table(source, file)
            return _require_in_schema(used, _types(rows.data), file.name, may_lack_header)
        if not (missing := absent_paths(rows, missing)):
            return None
        for row in islice(filter(None, rows.data), 100):
            names |= dict.fromkeys(_all_paths(row))
        size, count = size + rows.nbytes, count + rows.count
        if size > limits.COLUMN_SEARCH_BYTES or (source.map and count > limits.COLUMN_SEARCH_MAPPED_ROWS):
            searched = f"the first {count:,} rows of "
            break
    if names:  # With no good row, the trouble lies elsewhere.
        place = searched + file.name + (" after map" if source.map else "")
        raise _missing(missing[0], used[missing[0]], list(names), place)
    return None


def require_names(used: Mapping[str, str], names: Collection[str], place: str) -> None:
    """The same check, where only the names of the outermost columns are known."""
    for path, setting in used.items():
        with suppress(BadRow):
            if not match_column(path, names):
                raise _missing(path, setting, names, place)


def _require_in_schema(
    used: Mapping[str, str], types: Mapping[str, pa.DataType], place: str, may_lack_header: bool
) -> None:
    for path, setting in used.items():
        try:
            if not _in_types(types, path):
                raise _missing(path, setting, list(_all_paths(types)), place, may_lack_header)
        except BadRow as fault:
            raise RecipeError(f"{setting}: in {place}, {fault}") from None


def _refuse_wrapped_rows(source: Source, file: InputFile, paths: list[str]) -> None:
    """A .json file that is one object usually holds a whole table, which must not become a single document."""
    first = list(islice((row for rows in read_rows(source, Part.whole(file), paths) for row in row_dicts(rows)), 2))
    if len(first) != 1 or not any(isinstance(value, list | dict) for value in first[0].values()):
        return
    with suppress(BadRow):
        values = [look_up(first[0], path) for path in paths]
        has_rows = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in first[0].values())
        if all(isinstance(value, list | dict) or (value is MISSING and has_rows) for value in values):
            raise WdsprepError(
                f"{file.url} is one object, and not around one list of rows with the recipe's columns. Save "
                "the rows as an array or as JSONL, as pandas does with orient='records'; or, if it is one row, name "
                "the file .jsonl"
            )


def _rows_for_templates(recipe: Recipe, name: str, file: InputFile, paths: list[str]) -> Iterator[RowBatch]:
    source = recipe.sources[name]
    if not source.map:
        yield from read_rows(source, Part.whole(file), paths)
        return
    function = load_map(source.map, name)
    for rows in read_rows(source, Part.whole(file), None):
        start = 0
        while start < rows.count:
            mapped = apply_map(function, rows.slice(start, start + _MAPPED_AT_ONCE))
            start += mapped.count
            yield mapped


def _types(columns: Mapping[str, pa.Array]) -> dict[str, pa.DataType]:
    return {name: column.type for name, column in columns.items()}


def _children(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, pa.StructType):
        return {child.name: child.type for child in value}
    return value if isinstance(value, Mapping) else None


def _in_row(row: Mapping[str, Any], path: str) -> bool:
    try:
        return look_up(row, path) is not MISSING
    except BadRow:  # Reading reports it, with the line.
        return True


def _in_types(types: Mapping[str, pa.DataType], path: str) -> bool:
    found = match_column(path, types)
    if not found or found.rest is None:
        return bool(found)
    kind = types[found.name]
    step, _, rest = found.rest.partition(".")
    if (children := _children(kind)) is not None:
        return _in_types(children, found.rest)
    if isinstance(kind, pa.MapType):  # Its keys are data.
        return True
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and step.strip().isdecimal():
        return not rest or _in_types({step: kind.value_type}, found.rest)
    return False


def _all_paths(columns: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    for name, value in islice(columns.items(), 1000):
        if depth and (children := _children(value)):
            yield from (f"{name}.{path}" for path in islice(_all_paths(children, depth - 1), _NAMES_SHOWN))
        else:
            yield str(name)


def _missing(path: str, setting: str, names: Collection[str], place: str, may_lack_header: bool = False) -> RecipeError:
    shown = [name if len(name) <= 60 else name[:60] + "..." for name in islice(names, _NAMES_SHOWN)]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    is_bare = setting.count(".") > 1 and setting.endswith((".messages", ".tools", ".system"))
    braced = ("{}" if is_bare else "{{{}}}").format  # As the setting is written.
    guess = closest(path, [name for name in names if len(name) <= 200])
    fix = f"Did you mean {braced(guess)}?" if guess else f"Set {setting} to use one of them."
    if path == "text" and setting.startswith("sources.") and not guess:
        fix += " For rows without a text, leave out sequence."
    if "input_ids.npy" in names:
        fix = "It looks like a shard that wdsprep wrote: move that dataset out of the inputs, or narrow the pattern."
    if may_lack_header and not guess:
        fix += f" {_NO_HEADER}"
    return RecipeError(f"{setting} uses {braced(path)}, but the columns of {place} are {', '.join(shown)}{more}. {fix}")
