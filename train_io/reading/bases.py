"""From a dataset down through the bases that it is built on, and what their manifests say together."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from train_io.errors import DatasetError, NotFoundError
from train_io.format.checksums import FileHasher
from train_io.format.manifest import Manifest, read_manifest
from train_io.store.files import Store
from train_io.store.pointers import follow


class Opened(NamedTuple):
    """One folder, and its own manifest."""

    store: Store
    manifest: Manifest


def split_fingerprint(manifest: Manifest, split: str) -> str:
    """Of the split's content, wherever it lies. Saved states and other datasets hold it, so it must never change."""
    hasher = FileHasher()
    for shard in manifest.shards(split):
        hasher.update(f"{shard.checksum} {shard.rows}\n".encode())
    if manifest.base:
        hasher.update(f"on {manifest.base.splits[split].fingerprint}\n".encode())
        for choice in manifest.base.splits[split].choices:
            hasher.update(f"{choice.first} {choice.span} {choice.checksum}\n".encode())
    return hasher.hexdigest()


def open_with_bases(store: Store, listed_with: Iterable[str] = ()) -> list[Opened]:
    """The dataset, then its base, and so on. As each holds the fingerprint of the next, they cannot form a ring."""
    chain, named = [Opened(store, read_manifest(store))], list(listed_with)
    while chain[-1].manifest.base:
        chain.append(_open_base(chain[-1], named))
    return chain


def _open_base(upper: Opened, listed_with: list[str]) -> Opened:
    assert upper.manifest.base is not None
    store = follow(upper.manifest.base.folder, upper.store, listed_with)
    built_on = f"{upper.store} is built on {store}"
    try:
        manifest = read_manifest(store)
    except NotFoundError as error:
        raise NotFoundError(
            f"{built_on}, which is missing. Put it back; or run the write of {upper.store} again with the base's new "
            "URL, which computes nothing."
        ) from error
    except DatasetError as error:
        fix = ""
        if upper.store.options and not (store.options or store.local):
            fix = " storage_options go only to the stores that you name, so set its keys in the environment."
        raise type(error)(f"{built_on}, which cannot be opened: {str(error).rstrip('.')}.{fix}") from error
    for name, split in upper.manifest.base.splits.items():
        is_same = name in manifest.splits and split_fingerprint(manifest, name) == split.fingerprint
        if not is_same or any(each.first + each.span > manifest.splits[name].samples for each in split.choices[-1:]):
            raise DatasetError(f"{built_on}, whose split {name} has been replaced. Put it back, or write this again.")
    return Opened(store, manifest)


def whole_manifest(chain: Sequence[Opened]) -> Manifest:
    """The first one's, with all that a row has from the bases. Its shards are still only its own."""
    whole = chain[-1].manifest
    for store, own in reversed(chain[:-1]):
        assert own.base is not None
        if taken := {field.name for field in own.fields} & {field.name for field in whole.fields}:
            raise DatasetError(f"{store} and its base both have a field {taken.pop()}. Write it again.")
        inherited = [replace(field, shape=own.base.shapes.get(field.name, field.shape)) for field in whole.fields]
        described = ("foreign", "group", "sequence", "kept_sequences", "tokenizer", "inputs", "source_names")
        whole = replace(
            own,
            fields=inherited + own.fields,
            models=whole.models | own.models,
            **{name: getattr(whole, name) for name in described},
        )
    return whole
