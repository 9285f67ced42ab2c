"""pydantic's findings, worded as the place, the value and the fix."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from wdsprep.errors import closest
from wdsprep.recipe import layer, schema
from wdsprep.recipe.source import Map, Source
from wdsprep.recipe.values import Section
from wdsprep.recipe.yaml_text import KeyPath, is_free_form

_SHOWN = 3
_SECTIONS: dict[KeyPath, type[Section]] = {
    (): schema.Recipe,
    ("tokenizer",): schema.Tokenizer,
    ("sources", "*"): Source,
    ("sources", "*", "map"): Map,
    ("filter",): schema.Filter,
    ("filter", "similarity"): schema.Similarity,
    ("dedup",): schema.Dedup,
    ("sequence",): schema.SequenceSection,
    ("embed", "*"): schema.Embed,
    ("output",): schema.OutputSection,
}
_LAYER_SECTIONS: dict[KeyPath, type[Section]] = {
    (): layer.LayerRecipe,
    ("base",): layer.BaseSection,
    ("embed", "*"): layer.EmbedFunction,
    ("filter",): layer.LayerFilter,
    ("filter", "similarity"): schema.Similarity,
    ("output",): schema.OutputSection,
}
_NEEDS_BASE = "It needs base in place of sources: write the dataset first, and then a second recipe on it."
_EXAMPLES: dict[KeyPath, str] = {
    ("base",): "base: s3://corpora/photos, which is one dataset. Give each of several a recipe of its own",
    ("filter", "where"): "where: {score: {min: 0.3}, language: [en, de]}",
    ("sources",): 'sources: {web: {files: "data/*.jsonl"}}',
    ("sources", "*"): 'web: {files: "data/*.jsonl"}',
    ("sources", "*", "messages"): "messages: conversations, or messages: [prompt, completion]",
    ("sources", "*", "repeat"): "repeat: 2.5, or repeat: 0.25 to keep a quarter",
    ("filter", "similarity"): "similarity: {of: [clip_embedding, image_embedding], min: 0.28}",
    ("filter", "similarity", "of"): "of: [clip_embedding, image_embedding]",
    ("filter", "similarity", "min"): "min: 0.28",
    ("dedup",): "dedup: true, or dedup: {near: 0.8, against: [s3://corpora/october]}",
    ("dedup", "near"): "near: 0.8",
    ("dedup", "against"): "against: [s3://corpora/october]",
    ("decontaminate",): "decontaminate: [test]",
    ("sequence",): "sequence: {mode: pack, length: 2048}",
    ("sequence", "mode"): "mode: pack",
    ("sequence", "length"): "length: 2048",
    ("allow",): "allow: [blank, bad_row]",
    ("limit",): "limit: {train: 50000}",
    ("shuffle",): "shuffle: true, or shuffle: [train]",
    ("output", "shard_size"): "shard_size: 256MB",
}


def explain(error: ValidationError, place: str, lines: Mapping[KeyPath, int]) -> str:
    findings, has_base = error.errors(), error.title == layer.LayerRecipe.__name__
    # A mistyped key also leaves the right one missing, so unknown keys are reported alone.
    findings = [finding for finding in findings if finding["type"] == "extra_forbidden"] or findings
    messages: dict[KeyPath, str] = {}
    for finding in findings:
        path = tuple(key for key in finding["loc"] if key not in ("[key]", "[keys]", "[flag]"))
        path = path[:1] if path[:1] == ("shuffle",) else path  # The rest names a branch of its union.
        path = path[:3] if _pattern(path)[:3] == ("sources", "*", "messages") else path
        line = next((f":{lines[path[:n]]}" for n in range(len(path), 0, -1) if path[:n] in lines), "")
        messages.setdefault(path, f"{place}{line}: {_problem(finding, path, has_base)}")
    return "\n".join(list(messages.values())[:_SHOWN])


def _pattern(path: KeyPath) -> KeyPath:
    return (path[0], "*", *path[2:]) if len(path) > 1 and path[0] in ("sources", "embed") else path


def _problem(finding: Any, path: KeyPath, has_base: bool) -> str:
    name = ".".join(map(str, path))
    example = f" Write it as in {_EXAMPLES[_pattern(path)]}." if _pattern(path) in _EXAMPLES else ""
    if finding["type"] == "extra_forbidden":
        return f"{name} is not a key. {_suggestion(path, has_base)}"
    if finding["type"] == "missing":
        return f"{name} is missing.{example}"
    reason = finding["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if finding["type"] in ("model_type", "dict_type"):
        reason = "it should hold keys and values"
    if isinstance(finding["input"], dict) or is_free_form(path):
        return f"{name}: {reason}." if name else f"{reason}."
    return f"{name} is {repr(finding['input'])[:80]}, but {reason[0].lower()}{reason[1:]}.{example}"


def _suggestion(path: KeyPath, has_base: bool) -> str:
    sections, others = (_LAYER_SECTIONS, _SECTIONS) if has_base else (_SECTIONS, _LAYER_SECTIONS)
    parent = _pattern(path[:-1])
    key, keys = str(path[-1]), list(sections[parent].model_fields)
    if parent in others and key in others[parent].model_fields:
        return f"It is not for a recipe with base, whose keys are {', '.join(keys)}." if has_base else _NEEDS_BASE
    if path == ("output", "format"):  # Sources have that key too, but it is not what was meant.
        return f"The output is always WebDataset tars, and its keys are {', '.join(keys)}."
    homes = [home for home, section in sections.items() if key in section.model_fields]
    if homes:
        return f"It belongs in {'.'.join(map(str, homes[0])).replace('*', 'NAME') or 'the top level'}."
    return f"Did you mean {guess}?" if (guess := closest(key, keys)) else f"The keys are {', '.join(keys)}."
