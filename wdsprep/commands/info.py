"""`wdsprep info`: what a dataset holds, and what was dropped on the way."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from train_io.format.manifest import Manifest
from train_io.reading.bases import Opened, open_with_bases, whole_manifest
from train_io.store.files import Store
from wdsprep.console import counted, drops_text, shape_text, size_text
from wdsprep.counts import add_to
from wdsprep.recipe.values import MAX_LENGTH
from wdsprep.storage.examples import with_examples

_BAD_ROWS_SHOWN, _CLASSES_SHOWN = 5, 8


def info(url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What `wdsprep info --json` prints. `samples` and `dropped` count rows."""
    return facts_of(described(Store(url, storage_options)))


def described(store: Store) -> Manifest:
    """With the examples of what it dropped, and all that its rows have from its bases."""
    (_, own), *bases = open_with_bases(store)
    return whole_manifest([Opened(store, with_examples(own)), *bases])


def facts_of(manifest: Manifest) -> dict[str, Any]:
    without_lists = msgspec.structs.replace(manifest, base=None, shardlist=[], other_shards=[])
    content = msgspec.json.decode(msgspec.json.encode(without_lists)) | {"base": manifest.base and manifest.base.folder}
    for name, split in content["splits"].items():
        shards = manifest.shards(name)
        split |= {"shards": len(shards), "bytes": sum(shard.filesize for shard in shards)}
    dropped: dict[str, int] = {}
    for counts in manifest.sources.values():
        add_to(dropped, counts.dropped)
    truncated: dict[str, Any] = {
        "documents": sum(counts.truncated_documents for counts in manifest.sources.values()),
        "tokens": sum(counts.truncated_tokens for counts in manifest.sources.values()),
    }
    if manifest.kept_sequences and manifest.sources and not manifest.base:
        truncated["sequences"] = {name: manifest.summaries[name].truncated_rows for name in manifest.kept_sequences}
    fields = {field.pop("name"): field for field in content["fields"]}
    hidden = ("shardlist", "other_shards", "wids_version", "source_names", "dropped_examples", "hashes")
    shown = {key: value for key, value in content.items() if key not in hidden}
    return shown | {"fields": fields, "dropped": dropped, "truncated": truncated}


def summary(facts: Mapping[str, Any]) -> str:
    lines = [(name, _split_text(split, has_tokens=bool(facts["sequence"]))) for name, split in facts["splits"].items()]
    if facts["base"]:
        lines.append(("base", facts["base"]))
    if facts["foreign"]:
        members = dict.fromkeys(member for tars in facts["inputs"].values() for member in tars.get("members", ()))
        lines.append(("members", ", ".join(members)))
    if facts["fields"]:
        fields = (f"{name} {field['dtype']}{_shape(field)}" for name, field in facts["fields"].items())
        lines.append(("fields", ", ".join(fields) + (f"; {facts['group']} rows a key" if facts["group"] > 1 else "")))
    if tokenizer := facts["tokenizer"]:
        lines.append(("tokenizer", f"{tokenizer['name']}, run by {tokenizer['backend']}"))
    for name, model in facts["models"].items():
        truncated = f"; {model['truncated_texts']:,} texts truncated" if "max_tokens" in model else ""
        lines.append(("embedding", f"{name} from {model['model']}{truncated}"))
    for name, kept in facts["kept_sequences"].items():
        length = "any length" if kept["length"] == MAX_LENGTH else f"up to {kept['length']:,} tokens"
        lines.append(("sequence", f"{name} of {length}"))
    for name, counts in facts["summaries"].items():
        if classes := list(counts.get("classes", ())):
            shown = ", ".join(classes[:_CLASSES_SHOWN]) + (" ..." if len(classes) > _CLASSES_SHOWN else "")
            lines.append(("classes", f"{len(classes):,} in {name}: {shown}"))
    if facts["sources"]:
        read, kept_tokens = (sum(counts[key] for counts in facts["sources"].values()) for key in ("read", "tokens"))
        documents, tokens = facts["truncated"]["documents"], facts["truncated"]["tokens"]
        lost = f"{documents:,} documents lost {tokens:,} tokens, {tokens / max(1, tokens + kept_tokens):.1%} of all"
        drops = [drops_text(facts["dropped"])] if facts["dropped"] else []
        drops += [f"{count:,} tokens of {_TOKEN_DROPS.get(k, k)}" for k, count in facts["dropped_tokens"].items()]
        cuts = [lost] if documents else []
        cuts += [
            f"{counted(rows, 'row')} of {name}"
            for name, rows in facts["truncated"].get("sequences", {}).items()
            if rows
        ]
        lines.append(("read", counted(read, "row")))
        if (facts["sequence"] or facts["kept_sequences"]) and not facts["base"]:
            lines.append(("truncated", "; ".join(cuts) or "nothing"))
        lines.append(("dropped", ", ".join(drops) or "nothing"))
        if len(facts["sources"]) > 1 or any(counts["repeats"] for counts in facts["sources"].values()):
            lines += [("source", _source_text(name, counts, kept_tokens)) for name, counts in facts["sources"].items()]
    bad_rows = [row for counts in facts["sources"].values() for row in counts["bad_rows"]]
    lines += [("bad row", row) for row in bad_rows[:_BAD_ROWS_SHOWN]]
    if len(bad_rows) > _BAD_ROWS_SHOWN:
        lines.append(("", "`wdsprep info --json` lists more"))
    width = max((len(label) for label, _ in lines), default=0)
    return "\n".join(f"{label:{width}}  {text}" for label, text in lines)


_TOKEN_DROPS = {"tail": "the stream's tail", "limit": "a document that the limit cut"}


def _source_text(name: str, counts: Mapping[str, Any], all_tokens: int) -> str:
    repeats = f", with {counted(counts['repeats'], 'repeat')}" if counts["repeats"] else ""
    if not all_tokens:
        return f"{name}: {counted(counts['documents'], 'row')}{repeats}"
    share, documents = counts["tokens"] / all_tokens, counted(counts["documents"], "document")
    return f"{name}: {share:.1%} of the tokens, {counts['tokens']:,} in {documents}{repeats}"


def _shape(field: Mapping[str, Any]) -> str:
    return f"[{shape_text(field['shape'])}]" if field["shape"] else ""


def _split_text(split: Mapping[str, int], has_tokens: bool) -> str:
    parts = [counted(split["samples"], "row")] + ([f"{split['tokens']:,} tokens"] if has_tokens else [])
    if split["padding"]:
        parts.append(f"{split['padding'] / (split['padding'] + split['tokens']):.1%} padding")
    if split["shards"]:
        parts.append(f"{size_text(split['bytes'])} in {counted(split['shards'], 'shard')}")
    return ", ".join(parts)
