"""Deleting many objects on S3 with few requests."""

from collections.abc import Sequence
from typing import Any

from train_io.errors import DatasetError
from train_io.store.client import Client

NAMES_A_REQUEST = 1000  # The most that S3 takes.


def delete_in_batches(client: Client, folder_url: str, names: Sequence[str]) -> list[str]:
    """Returns the names that the store has not confirmed. It stops at the first request that fails."""
    impatient = Client(folder_url, client.options, patience=0)  # A store that cannot do it may look like a busy one.
    left: list[str] = []
    for start in range(0, len(names), NAMES_A_REQUEST):
        try:
            left += _delete_batch(impatient, folder_url, names[start : start + NAMES_A_REQUEST])
        except DatasetError:
            return [*left, *names[start:]]
    return left


def _delete_batch(client: Client, folder_url: str, names: Sequence[str]) -> list[str]:
    def delete(fs: Any, path: str) -> list[str]:
        keys = {fs.split_path(f"{path}/{name}")[1]: name for name in names}
        objects = [{"Key": key} for key in keys]
        reply = fs.call_s3("delete_objects", Bucket=fs.split_path(path)[0], Delete={"Objects": objects})
        deleted = {entry["Key"] for entry in reply.get("Deleted", [])}
        return [name for key, name in keys.items() if key not in deleted]

    return client.request(folder_url, delete, "delete in")
