"""Finding the datasets that `dedup.against` names, and whether their hashes can match this write's."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from train_io.errors import DatasetError
from train_io.format.checksums import json_checksum
from train_io.format.manifest import Field, Hashes, Manifest, read_manifest
from train_io.store.files import Store
from train_io.store.filesystems import real_url
from wdsprep.blobs.blob import BlobSection
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.fields import kept_kind
from wdsprep.fields.row_spec import RowSpec
from wdsprep.matching.word_runs import word_count
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.public import public_recipe
from wdsprep.recipe.schema import is_caption
from wdsprep.storage.hashes import HASHES_VERSION, EarlierDataset

RecordedRecipe = Mapping[str, Any]  # As a manifest has it.
_PATH = re.compile(r"\{[^{}]*\}")  # In a template.
_CHAT = "{a chat template}"


def find_earlier(spec: RowSpec, output: Store | None) -> list[EarlierDataset]:
    """A dataset on the output's kind of store gets its options."""
    found = []
    for url in spec.recipe.against:
        options = output.options if output and url.partition("://")[0] == output.url.partition("://")[0] else None
        store = Store(url, options, output.client.patience if output else None)
        if output and real_url(store.url) == real_url(output.url):
            raise RecipeError(f"dedup.against names the output, {output}. Write new data to a new folder beside it.")
        found.append(_earlier_dataset(spec, store))
    return found


def _earlier_dataset(spec: RowSpec, store: Store) -> EarlierDataset:
    try:
        manifest = read_manifest(store)
    except DatasetError as error:
        raise WdsprepError(f"dedup.against: {error}") from error
    hashes, near = manifest.hashes, spec.recipe.near
    if manifest.base:
        raise WdsprepError(
            f"dedup.against: {store} is built on a base, and has no hashes of its own. Name the dataset that was "
            "written from sources, all of whose documents then count."
        )
    if hashes is None:
        raise WdsprepError(
            f"dedup.against: {store} keeps no hashes of its documents. Write its sources again with dedup: true, "
            "either with --overwrite or to another folder that you then name here."
        )
    if hashes.version > HASHES_VERSION:
        raise WdsprepError(f"dedup.against: {store} has hashes of version {hashes.version}, too new. Upgrade wdsprep.")
    no_near = _why_no_near_copy_matches(spec, manifest, hashes) if near else None
    cause = _other_parts(spec, manifest) or no_near or (None if near else _other_fixed_text(spec, manifest))
    if cause:
        stop_unless_allowed(spec.recipe.allow, ("against", f"dedup.against: {store} {cause}"))
    signatures = hashes.signatures if near and not no_near else []
    return EarlierDataset(store, hashes.digests, signatures, hashes.labels == spec.labels_checksum)


def _other_parts(spec: RowSpec, manifest: Manifest) -> str | None:
    theirs, ours = (
        _hashed_parts(manifest.recipe, manifest.fields),
        _hashed_parts(public_recipe(spec.recipe), spec.stored_fields()),
    )
    if theirs == ours:
        return None
    return (
        f"knows a row by ({theirs}), and this recipe by ({ours}), so copies would be missed. "
        "Give both recipes the same parts, under the same names and types."
    )


def _hashed_parts(recipe: RecordedRecipe, fields: list[Field]) -> str:
    """What goes into a row's hashes. Several sequences or blobs go in by their names, so those matter too."""
    sources, kept = recipe.get("sources", {}).values(), recipe.get("keep", {})
    sequences = []
    blobs = {("image", embed["image"]) for embed in recipe.get("embed", {}).values() if "image" in embed}
    for name, entry in kept.items():
        section = kept_kind(entry).Settings
        sequences += [name] if section.holds_tokens else []
        if issubclass(section, BlobSection):
            dtype = next(f"{field.dtype} " for field in fields if field.name == name) if section.holds_numbers else ""
            blobs.add((dtype + section.noun, entry[section.kind()]))
    has_text = "sequence" in recipe or any("text" in source for source in sources)
    parts = ["a text"] if has_text else _in_place_of_text(kept, has_blobs=bool(blobs))
    parts += ["a pair"] if any("pair" in source for source in sources) else []
    parts += _named_if_several([("kept sequence", name) for name in sequences]) + _named_if_several(blobs)
    return ", ".join(parts)


def _named_if_several(parts: Collection[tuple[str, str]]) -> list[str]:
    """Each is a noun and a name."""
    return [f"the {noun} {name}" if len(parts) > 1 else f"one {noun}" for noun, name in sorted(parts)]


def _in_place_of_text(kept: Mapping[str, Any], has_blobs: bool) -> list[str]:
    """The kept values that count, and for a text, what its template adds to every row."""
    texts = {name: template for name, template in kept.items() if isinstance(template, str)}
    names = [name for name in texts if is_caption(name, texts[name])] if has_blobs else kept
    fixed = {name: _PATH.sub("", texts.get(name, "")) for name in sorted(names)}
    return [f"keep.{name} with {text!r}" if text else f"keep.{name}" for name, text in fixed.items()]


def _other_fixed_text(spec: RowSpec, manifest: Manifest) -> str | None:
    """An exact copy has the same fixed text. Near copies are found whatever that is."""
    shared = _fixed_texts(manifest.recipe) & _fixed_texts(public_recipe(spec.recipe))
    ours = json_checksum(spec.tokenizer.chat_template if spec.tokenizer else None)
    if (manifest.tokenizer or {}).get("chat_template", ours) != ours:
        shared.discard(_CHAT)
    if shared:
        return None
    return "has other templates than this recipe, so no text is an exact copy. Use the same, or give both dedup.near."


def _fixed_texts(recipe: RecordedRecipe) -> set[str]:
    """For each source, what its templates add to every row."""

    def fixed_text(source: Mapping[str, Any]) -> str:
        templates = "".join(source.get(key, "") for key in ("text", "pair", "prompt", "target"))
        return _CHAT if "messages" in source else _PATH.sub("", templates)

    return set(map(fixed_text, recipe.get("sources", {}).values()))


def _why_no_near_copy_matches(spec: RowSpec, manifest: Manifest, hashes: Hashes) -> str | None:
    if not hashes.signatures:
        cause = "without dedup.near"
    elif (manifest.tokenizer or {}).get("vocabulary") != (spec.tokenizer and spec.tokenizer.vocabulary):
        cause = "with another tokenizer"
    elif hashes.version == 1 and (any(map(word_count, _fixed_texts(manifest.recipe))) or spec.labels_checksum):
        cause = f"by {manifest.writer}, which hashed templates and labels otherwise"
    elif hashes.labels != spec.labels_checksum:
        cause = "with other labels or classes"
    else:
        return None
    return f"was written {cause}, so only exact copies of its documents can be found. Write it again as this one is."
