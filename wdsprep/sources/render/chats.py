"""A row's chat from its columns, and findings of chats that a recipe reads in part or as text."""

import json
import re
from collections import Counter
from dataclasses import replace
from math import isnan
from typing import Any

import numpy as np
import pyarrow as pa

from wdsprep.arrays import from_arrow
from wdsprep.counts import Finding
from wdsprep.recipe.source import Source
from wdsprep.sources.column_paths import MISSING, folded, to_python, values_of
from wdsprep.sources.render.chat_layouts import joined_chat, system_text
from wdsprep.sources.render.templates import column_name
from wdsprep.sources.render.values import texts_of
from wdsprep.sources.rows import RowBatch, excerpt

# As JSON or Python writes them, bare or in an object.
_MESSAGES = re.compile(
    rb"""(?s)(\{.{0,60}?)?\[\s*\{.*?["'](role|from)["']:\s*["'](?i:system|user|human|assistant|gpt)["']"""
)
_IDS = re.compile(rb"\[\d+(, ?\d+){2,}+\]")


def chats_of(source: Source, message_columns: list[str], rows: RowBatch) -> list[tuple[Any, Any]]:
    """Each row's chat and tools. The chat is None if one of its columns is empty."""
    columns = [_json_values(rows, setting) for setting in message_columns]
    tools = _json_values(rows, source.tools) if source.tools else [None] * rows.count
    systems = [""] * rows.count
    if source.system:
        systems = texts_of(rows, column_name(source.system), objects=False).to_pylist()
    chats = [
        None if None in parts else joined_chat(parts, system) for *parts, system in zip(*columns, systems, strict=True)
    ]
    return list(zip(chats, tools, strict=True))


def unread_chat_columns(source: Source, rows: RowBatch, chats: list[Any], kept: np.ndarray) -> Counter[Finding]:
    """For columns that, by their names, hold a part of the chat. `chats` are those of the rows `kept`."""
    findings: Counter[Finding] = Counter()
    if not source.unread_chat_columns:
        return findings
    names = set().union(*rows.data) if isinstance(rows.data, list) else rows.data
    present = {folded(str(name)) for name in names}
    for column, key in source.unread_chat_columns.items():
        if column not in present:  # As is usual. Looking for it in each row is slow.
            continue
        # A fault in a column that nobody asked for makes no row bad.
        texts = texts_of(replace(rows, faults={}), column, objects=True).to_pylist()
        for row, (chat, _) in zip(kept.tolist(), chats, strict=True):
            text = texts[row].strip()
            if text not in ("", "[]") and text not in (system_text(chat) or ""):
                problem = f"have a value in the column {column}, which is left out. To use it, add {key}: {column}."
                findings[Finding("unread_column", problem)] += 1
    return findings


def lists_as_text(path: str, texts: pa.LargeStringArray, kept: np.ndarray, is_main: bool) -> Counter[Finding]:
    """For a column of the main sequence, or a kept one, that holds messages or ids, whose JSON would be learnt."""
    findings: Counter[Finding] = Counter()
    values = from_arrow(texts)
    if not len(values.values):
        return findings
    if is_main:
        for_chats = f"in place of the templates: messages: {path}, or messages: [prompt, completion]"
        for_ids = "save them as a .npy or .bin file, and name that in tokens"
    else:
        for_chats = f"as in tokens: {{messages: {path}}}"
        for_ids = "keep them as a number, with dtype: int64"
    # An empty row gets its neighbours' bytes, and then matches no pattern.
    opened = kept[np.isin(values.values.take(values.offsets[kept], mode="clip"), list(b"[{"))]
    for row in opened[np.isin(values.values[values.offsets[opened + 1] - 1], list(b"]}"))].tolist():
        value = values.row(row).tobytes()
        if _MESSAGES.match(value):
            problem = (
                f"have messages in {{{path}}}, which are tokenized as JSON text. Name it in messages, {for_chats}."
            )
            findings[Finding("json_text", problem)] += 1
        elif _IDS.fullmatch(value):
            problem = (
                f"have a list of whole numbers in {{{path}}}, which is tokenized as JSON text. "
                f"If they are token ids, {for_ids}."
            )
            findings[Finding("json_text", problem)] += 1
    return findings


def _json_values(rows: RowBatch, setting: str) -> list[Any]:
    """A chat column's values, with None for an empty one. Tables hold them as JSON text."""
    path = column_name(setting)
    values = values_of(rows, path)
    if isinstance(values, pa.Array):
        values = list(map(_without_nulls, to_python(values, rows)))
    for row, value in enumerate(values):
        if isinstance(value, str):
            try:
                value = json.loads(value) if value.strip() else None
            except (ValueError, RecursionError):
                rows.faults.setdefault(row, f"the column {path} holds {excerpt(value)}, which is not a JSON list")
        is_empty = isinstance(value, list | dict) and not value
        values[row] = None if is_empty or value is MISSING or (isinstance(value, float) and isnan(value)) else value
    return values


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
