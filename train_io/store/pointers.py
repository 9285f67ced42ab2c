"""How a dataset names another folder: by a relative path within one store, and otherwise by its URL.

    s3://mine/index   to   s3://mine/tars     is   "../tars"
    /data/index       to   s3://theirs/tars   is   "s3://theirs/tars"

A manifest may come from anyone, so `follow` trusts no pointer. One from a remote folder never leads to a disk, and
none can take a user's `storage_options` away from the stores that the user named.
"""

import os
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from train_io.errors import DatasetError, redact
from train_io.store.files import Store
from train_io.store.filesystems import is_bucket, is_local, is_web, real_url, store_of

_SECRET = re.compile(r"[^/]*//[^/]*@|https?://.*[?#]", re.DOTALL)  # A password, or a query that may be a signature.


def pointer_to(url: str, origin: Store) -> str:
    """What the dataset in `origin` records for the folder `url`. It is empty for `origin` itself."""
    if store_of(url) == store_of(origin.url):
        # With links resolved, as ".." leads out of the folder that a link stands for.
        start, end = (_path_in_store(real_url(each)) for each in (origin.url, url))
        pointer = posixpath.relpath(f"/{end}", f"/{start}")
        return "" if pointer == "." else pointer
    if is_local(url):
        raise DatasetError(
            f"{origin} cannot refer to {url}, as a remote dataset never opens local files. "
            "Choose a local output, or upload the files first."
        )
    require_no_secret(url)
    return url


def require_no_secret(url: str) -> None:
    if not is_local(url) and _SECRET.match(url):
        raise DatasetError(
            f"the address of {re.split('[?#]', redact(url))[0]} has a password or a query, which no manifest may hold. "
            "Leave that out, and give it in storage_options, as `auth` or `params` for a web server."
        )


def follow(pointer: str, origin: Store, listed_with: Iterable[str] = ()) -> Store:
    """The folder that the dataset in `origin` points to. `listed_with` is as for `options_for`."""
    if not pointer:
        return origin
    url = _resolved(pointer, origin)
    return Store(url, options_for(url, origin, listed_with), origin.client.patience)


def options_for(url: str, origin: Store, listed_with: Iterable[str] = ()) -> dict[str, Any]:
    """The options of `origin`, if they may go to `url`. `listed_with` are other URLs that they were given for.

    They are for the buckets and hosts that the user named. With only local folders named, they can only be meant for
    where those point.
    """
    named = {store_of(each) for each in (origin.url, *listed_with) if not is_local(each)}
    return origin.options if not named or store_of(url) in named else {}


def _resolved(pointer: str, origin: Store) -> str:
    if "://" in pointer:
        require_no_secret(pointer)
        url = pointer
    elif origin.local:
        return os.path.normpath(os.path.join(real_url(origin.url), pointer))
    else:
        path = posixpath.normpath(posixpath.join(_path_in_store(origin.url), pointer))
        if path.split("/")[0] in ("", ".."):
            raise DatasetError(
                f"{origin} refers to {pointer!r}, which lies outside {store_of(origin.url)}. "
                "Copy both folders so that they lie as they did, or make the dataset again where it is now."
            )
        url = store_of(origin.url) if path == "." else f"{store_of(origin.url)}/{path}"
    # fsspec's other schemes, and its chains with "::", can open local files or log in to any host.
    if not (is_web(url) or ((is_bucket(url) or url.startswith("hf://")) and "::" not in url)):
        raise DatasetError(
            f"{origin} cannot refer to {url}. Keep those files in a bucket (s3, gs or az), on a web server or the Hub, "
            "or in the dataset's own folder."
        )
    return url


def _path_in_store(url: str) -> str:
    return url.removeprefix(store_of(url)).strip("/")
