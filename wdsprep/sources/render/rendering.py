"""From rows to documents: clean, the templates, max_chars, and the count of what is dropped."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from train_io.errors import printable
from wdsprep.arrays import from_arrow, take
from wdsprep.images.found import FoundImage
from wdsprep.recipe.schema import Source
from wdsprep.sources import limits, strings
from wdsprep.sources.column_paths import to_python
from wdsprep.sources.render.chats import chats_of, lists_as_text, unread_chat_columns
from wdsprep.sources.render.cleaning import clean
from wdsprep.sources.render.templates import Template, optional_paths, sentences_key, values_key
from wdsprep.sources.render.values import filled_in, is_no_value, texts_of
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import Documents


def render(
    source: Source,
    templates: dict[str, Template],
    chat_columns: dict[str, list[str]],
    rows: RowBatch,
    find_images: Callable[[np.ndarray], dict[str, list[FoundImage]]],
) -> Documents:
    """The documents of `rows`, without the bad, the blank and the dropped. The faults it finds are added to `rows`.

    `templates` are those of texts. They, the chats' columns and the images are by the keys of their fields.
    `find_images` is told which rows are blank, and so need none.
    """
    in_documents = {key: template for key, template in templates.items() if template.role != "kept text"}
    document_paths = {path for template in in_documents.values() for path in template.paths}
    paths = dict.fromkeys(path for template in templates.values() for path in template.paths)
    as_typed = {path: texts_of(rows, path, objects=path not in document_paths) for path in paths}
    values = {path: clean(texts, source.clean) for path, texts in as_typed.items()}
    is_blank = {path: strings.is_blank(texts) for path, texts in values.items()}
    required = document_paths - optional_paths(in_documents.values())
    blank = np.zeros(rows.count, bool)
    for path in required:
        blank |= is_blank[path]
    for template in in_documents.values():  # Even with a ? on every path, a text must have some value.
        if template.role != "prompt" and required.isdisjoint(template.paths):
            blank |= np.logical_and.reduce([is_blank[path] for path in template.paths])
    texts = {
        key: filled_in(template, values if template.is_cleaned else as_typed, rows.count)
        for key, template in templates.items()
    }
    if source.max_chars:
        for key in texts.keys() & {"text", values_key("text"), sentences_key("text")}:
            texts[key] = pc.utf8_slice_codeunits(texts[key], 0, min(source.max_chars, 2 * limits.ROW_BYTES))
    for text in texts.values():
        if text.get_total_buffer_size() > limits.ROW_BYTES:
            for row in np.flatnonzero(from_arrow(text).lengths > limits.ROW_BYTES).tolist():
                rows.faults.setdefault(row, limits.TOO_LONG)
    chats = {key: chats_of(source, columns, rows) for key, columns in chat_columns.items()}
    for each in chats.values():
        blank |= np.array([chat is None for chat, _ in each], bool)
    images = find_images(blank)

    lost = np.zeros(rows.count, bool)
    if rows.faults or rows.drop_reasons:
        lost[[*rows.faults, *rows.drop_reasons]] = True
    kept = np.flatnonzero(~(blank | lost))
    dropped: Counter[str] = Counter()
    if len(kept) < rows.count:
        dropped.update(rows.drop_reasons.values())
        dropped += Counter(bad_row=len(rows.faults), blank=int(np.count_nonzero(blank & ~lost)))
        texts = {key: take(text, kept) for key, text in texts.items()}
        chats = {key: [each[row] for row in kept] for key, each in chats.items()}
        images = {key: [each[row] for row in kept] for key, each in images.items()}
    findings = unread_chat_columns(source, rows, chats.get("text", []), kept)
    tokenized = [key for key, template in templates.items() if template.is_tokenized]
    for path, is_main in {(path, key in source.templates) for key in tokenized for path in templates[key].paths}:
        findings += lists_as_text(path, values[path], kept, is_main)
    locate = rows.locate  # Taken out, so that the documents do not keep the rows in memory.
    skipped = sorted(rows.faults.items()) if source.on_error == "skip" else []
    bad_rows = [printable(f"{locate(row)}: {fault}") for row, fault in skipped]
    blanks = Counter({path: int(np.count_nonzero(is_blank[path] & ~lost)) for path in sorted(required)})
    filled = Counter({path: int((~is_blank[path][kept]).sum()) for path in values if path not in required})
    return Documents(
        len(kept),
        texts,
        lambda row: locate(int(kept[row])),
        chats,
        dropped,
        bad_rows,
        blanks,
        filled,
        findings,
        images=images,
        empty_rows=_count_empty(rows, np.flatnonzero(blank & ~lost)),
        names_files=rows.names_files,
    )


def _count_empty(rows: RowBatch, blank_rows: np.ndarray) -> int:
    """How many of them have no value in any column, as the lines between paragraphs do."""
    if rows.empty_before_map is not None:
        return len(rows.empty_before_map.intersection(blank_rows.tolist()))
    if rows.has_unread_columns or not len(blank_rows):
        return 0
    if isinstance(rows.data, list):
        values: Iterable[Iterable[Any]] = (rows.data[row].values() for row in blank_rows.tolist())
    else:
        columns = [to_python(_rows_of(column, blank_rows), replace(rows, faults={})) for column in rows.data.values()]
        values = zip(*columns, strict=True)
    return sum(all(map(is_no_value, row)) for row in values)


def _rows_of(column: pa.Array, rows: np.ndarray) -> pa.Array:
    try:
        return take(column, rows)
    except pa.ArrowNotImplementedError:  # As for string_view.
        return pa.concat_arrays([column[row : row + 1] for row in rows.tolist()])
