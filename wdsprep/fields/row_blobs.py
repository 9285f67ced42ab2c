"""The blobs by which `dedup` and `holdout` know a row."""

import xxhash

from wdsprep.blobs.blob import Blob, RowBlobs
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import LABEL_NAMES
from wdsprep.recipe.schema import Recipe


def first_images(candidates: Candidates, recipe: Recipe) -> list[Blob | None]:
    columns = [candidates.found_blobs[key] for key in recipe.image_keys]
    return [next((column[row][0] for column in columns if column[row]), None) for row in range(candidates.count)]


def main_blobs(candidates: Candidates, recipe: Recipe) -> list[Blob | None]:
    """What each row is about, if that is a blob: its first image, or else its largest other one.

    A smaller one, such as a span or a caption, only describes that. So does a label, and an array beside a text.
    """
    has_text = "text" in candidates.rendered
    columns = [
        candidates.found_blobs[f"keep.{name}"]
        for name, entry in recipe.keep.items()
        if entry.holds_blobs and name not in LABEL_NAMES and not (has_text and entry.holds_numbers)
    ]
    others = ([blob for column in columns for blob in column[row]] for row in range(candidates.count))
    largest = (max(blobs, key=lambda blob: (blob.size, blob.digest), default=None) for blobs in others)
    return [image or other for image, other in zip(first_images(candidates, recipe), largest, strict=True)]


def blob_digests(candidates: Candidates, recipe: Recipe) -> list[list[bytes]]:
    """For each template of blobs, however many fields use it, and in an order that theirs does not change."""
    keys = {template: key for key, template in recipe.blob_templates.items()}
    return [list(map(digest_of, candidates.found_blobs[keys[template]])) for template in sorted(keys)]


def digest_of(blobs: RowBlobs) -> bytes:
    return blobs[0].digest if len(blobs) == 1 else xxhash.xxh3_128_digest(b"".join(blob.digest for blob in blobs))
