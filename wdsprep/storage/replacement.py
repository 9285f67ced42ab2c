"""Replacing a finished dataset, so that a failure at any moment leaves one that is whole or can be made whole.

The new dataset is written in full to a subfolder, beside the old one. Its manifest there is the point of no return:
from then on its files move up, and whoever next writes to the output finishes that, with no need of the inputs.
"""

from train_io.errors import NotFoundError
from train_io.format.index import INDEX_FOLDER
from train_io.format.manifest import MANIFEST_NAME, PRIVATE_FOLDER, Manifest, read_manifest
from wdsprep.errors import WdsprepError
from wdsprep.storage.folder import Folder
from wdsprep.storage.hashes import HASHES_FOLDER, hash_files
from wdsprep.storage.output import OutputFolder, index_files
from wdsprep.storage.tokenizer_files import read_tokenizer

REPLACEMENT_FOLDER = f"{PRIVATE_FOLDER}/replacement"


def waiting_replacement(output: Folder) -> Manifest | None:
    """The manifest of a new dataset that is complete, and not yet wholly in place."""
    replacement = output.sub(REPLACEMENT_FOLDER)
    return read_manifest(replacement) if MANIFEST_NAME in replacement.listing() else None


def finish_replacement(output: Folder) -> Manifest | None:
    """Put a waiting dataset in place, and return its manifest. The caller holds the lease."""
    manifest, replacement = waiting_replacement(output), output.sub(REPLACEMENT_FOLDER)
    if manifest is None:
        return None
    checksums = {shard.url: shard.checksum for shard in manifest.all_shards}
    checksums |= index_files(manifest) | hash_files(manifest.hashes)
    waiting = set(replacement.listing())
    for subfolder in (INDEX_FOLDER, HASHES_FOLDER):
        waiting |= {f"{subfolder}/{name}" for name in replacement.listing(subfolder)}
    for name in checksums.keys() - waiting:
        _require_moved(output, name, checksums[name])
    tokenizer = read_tokenizer(replacement, manifest)

    folder = OutputFolder(output)
    folder.clear_for([shard.url for shard in manifest.all_shards])
    output.move_from(replacement, sorted(checksums.keys() & waiting))
    folder.complete(manifest, {}, tokenizer)
    output.publish(MANIFEST_NAME, [manifest.to_bytes()])
    output.sync()
    replacement.remove([MANIFEST_NAME])  # First, so that no rerun takes what is left for a waiting dataset.
    output.remove_tree(REPLACEMENT_FOLDER)
    return manifest


def _require_moved(output: Folder, name: str, checksum: str) -> None:
    """The old dataset had files of the same names, so only the content shows that an earlier run moved this one."""
    try:
        is_moved = output.checksum(name, output.size(name)) == checksum
    except NotFoundError:
        is_moved = False
    if not is_moved:
        waiting = output.url_of(REPLACEMENT_FOLDER)
        raise WdsprepError(f"the new dataset in {waiting} has lost {name}. Delete that folder, and write it again.")
