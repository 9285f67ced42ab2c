"""From rows to documents: clean, the templates, max_chars, and the count of what is dropped."""

from collections import Counter
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from train_io.errors import printable
from wdsprep.arrays import from_arrow, take
from wdsprep.recipe.schema import Source
from wdsprep.sources import limits, strings
from wdsprep.sources.render.chats import chats_of, list_warnings, unread_column_warnings
from wdsprep.sources.render.cleaning import clean
from wdsprep.sources.render.templates import Template, optional_paths
from wdsprep.sources.render.values import texts_of
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import Documents


def render(source: Source, templates: dict[str, Template], rows: RowBatch) -> Documents:
    """The documents of `rows`, without the bad, the blank and the dropped. The faults it finds are added to `rows`."""
    in_documents = {key: template for key, template in templates.items() if not key.startswith("keep.")}
    document_paths = {path for template in in_documents.values() for path in template.paths}
    values: dict[str, pa.LargeStringArray] = {}
    for path in dict.fromkeys(path for template in templates.values() for path in template.paths):
        values[path] = clean(texts_of(rows, path, objects=path not in document_paths), source.clean)
    is_blank = {path: strings.is_blank(texts) for path, texts in values.items()}
    required = document_paths - optional_paths(in_documents.values())
    blank = np.zeros(rows.count, bool)
    for path in required:
        blank |= is_blank[path]
    for key, template in in_documents.items():
        if key != "prompt":  # Even with a ? on every path, a text must have some value.
            blank |= np.logical_and.reduce([is_blank[path] for path in template.paths])
    texts = {key: _fill(template, values, rows.count) for key, template in templates.items()}
    if source.max_chars:
        texts["text"] = pc.utf8_slice_codeunits(texts["text"], 0, min(source.max_chars, 2 * limits.ROW_BYTES))
    for text in texts.values():
        for row in np.flatnonzero(from_arrow(text).lengths > limits.ROW_BYTES).tolist():
            rows.faults.setdefault(row, limits.TOO_LONG)
    chats = chats_of(source, rows) if source.messages else None
    if chats:
        blank |= np.array([chat is None for chat, _ in chats], bool)

    dropped = Counter(rows.drop_reasons.values()) + Counter(bad_row=len(rows.faults))
    lost = np.zeros(rows.count, bool)
    lost[[*rows.faults, *rows.drop_reasons]] = True
    dropped += Counter(blank=int((blank & ~lost).sum()))
    kept = np.flatnonzero(~(blank | lost))
    if len(kept) < rows.count:
        texts = {key: take(text, kept) for key, text in texts.items()}
        chats = chats and [chats[row] for row in kept]
    warnings = unread_column_warnings(source, rows, chats or [], kept)
    for path in {path for key in source.templates for path in templates[key].paths}:
        warnings += list_warnings(path, values[path], kept)
    locate = rows.locate  # Taken out, so that the documents do not keep the rows in memory.
    skipped = sorted(rows.faults.items()) if source.on_error == "skip" else []
    bad_rows = [printable(f"{locate(row)}: {fault}") for row, fault in skipped]
    blanks = Counter({path: int((is_blank[path] & ~lost).sum()) for path in sorted(required)})
    filled = Counter({path: int((~is_blank[path][kept]).sum()) for path in values if path not in required})
    return Documents(
        len(kept), texts, lambda row: locate(int(kept[row])), chats, dropped, bad_rows, blanks, filled, warnings
    )


def _fill(template: Template, values: dict[str, pa.LargeStringArray], count: int) -> pa.LargeStringArray:
    if not template.paths:
        return pa.repeat(strings.scalar(template.literals[0]), count)
    pieces = []
    for literal, path in zip_longest(template.literals, template.paths):
        if literal:
            pieces.append(strings.scalar(literal))
        if path:
            pieces.append(values[path])
    return pieces[0] if len(pieces) == 1 else pc.binary_join_element_wise(*pieces, strings.scalar(""))
