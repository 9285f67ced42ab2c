"""What a blob's template gives for each row: paths, bytes or other values, before any is loaded."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, product, zip_longest
from typing import Any

import pyarrow as pa

from train_io.errors import DatasetError
from train_io.format.members import images_in, is_images_tar
from wdsprep.blobs.blob import BlobSection
from wdsprep.sources.column_paths import to_python, values_of
from wdsprep.sources.formats.tars import copied_column
from wdsprep.sources.render.templates import Template
from wdsprep.sources.render.values import as_text, filled_in, is_no_value, texts_of
from wdsprep.sources.rows import BadRow, RowBatch, excerpt


def blob_values(template: Template, section: BlobSection, rows: RowBatch) -> list[list[Any]]:
    """For each row, a value for each of its blobs. A row that has none to give is added to `rows.faults`."""
    is_one_column = template.literals == ("", "")
    if not is_one_column and not section.holds_several:
        texts = {path: texts_of(rows, path, objects=False) for path in template.paths}
        return [[path] for path in filled_in(template, texts, rows.count).to_pylist()]
    columns = [_column(rows, path, section) for path in template.paths]
    if not section.takes_lists:
        return [[_unwrapped(value)] for value in columns[0]]
    by_row: list[list[Any]] = [[] for _ in range(rows.count)]
    for row, cells in enumerate(zip(*columns, strict=True)):
        try:
            items = [_items(_parsed(cell), section) for cell in cells]
            by_row[row] = items[0] if is_one_column else [_path_from(template, each) for each in product(*items)]
        except BadRow as fault:
            rows.faults.setdefault(row, f"{template.text} {fault}")
    return by_row


def _column(rows: RowBatch, path: str, section: BlobSection) -> list[Any]:
    values = values_of(rows, path)
    if isinstance(values, pa.Array):
        return section.from_column(values) or to_python(values, rows)
    if section.copies_members and isinstance(rows.data, list):
        copied = copied_column(path)
        return [row.get(copied, value) for row, value in zip(rows.data, values, strict=True)]
    return values


def _parsed(cell: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if not (isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    raise BadRow(f'is {excerpt(cell)}, which is no list as JSON writes one, such as [1, 2] or ["a.jpg"]')


def _items(value: Any, section: BlobSection) -> list[Any]:
    """Where a row may have several, a single value is one, and a blank is none."""
    if not section.holds_several:
        return [_unwrapped(value)]
    if isinstance(value, list | tuple):
        return list(map(_unwrapped, value))
    if isinstance(value, bytes) and is_images_tar(value):  # As a dataset of ours holds them.
        try:
            return images_in(value, "it")
        except DatasetError as error:
            raise BadRow(f"is a tar, but {error}") from None
    return [] if is_no_value(value) else [_unwrapped(value)]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:  # As the datasets library stores a file.
        return value.get("path") if value.get("bytes") is None else value["bytes"]
    return value


def _path_from(template: Template, values: tuple[Any, ...]) -> str:
    return "".join(chain.from_iterable(zip_longest(template.literals, map(as_text, values), fillvalue="")))
