"""Sources on web servers, and the attempts that requests to the Hub get."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

from train_io.errors import DatasetError
from train_io.store import web
from train_io.store.client import Client
from train_io.store.retries import GaveUp, PassingFault, Retries
from wdsprep.console import note
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find.hub import settings
from wdsprep.sources.types import BY_CONTENT, InputFile

T = TypeVar("T")
ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0


class Unreachable(WdsprepError):
    """Every attempt failed."""


def retrying(action: Callable[[], T], url: str, attempts: int = ATTEMPTS, stop: threading.Event | None = None) -> T:
    """Run a request to the Hub, again after a broken connection or a PassingFault, with a note at each pause."""

    def attempt() -> T:
        try:
            return action()
        except ConnectionError as error:
            raise PassingFault(str(error)) from None
        except web.Refusal as error:
            raise WdsprepError(f"cannot read {url}: HTTP {error.status}. {settings.ACCESS_FIX}") from None
        except DatasetError as error:
            raise WdsprepError(str(error)) from None

    def note_pause(fault: PassingFault, seconds: float, _failed_seconds: float) -> None:
        note(f"{url} failed: {fault}; trying again in {seconds:.0f} s")

    try:
        return Retries(FIRST_WAIT_SECONDS, attempts, on_pause=note_pause).run(attempt, stop)
    except GaveUp as error:
        raise Unreachable(f"cannot read {url}: {error}, at attempt {error.attempts}. Try again later") from None


def web_file(client: Client, url: str) -> InputFile:
    """If its server does not give a size and a version, the file is read through and hashed."""
    file = client.retrying(lambda: web.describe(url, client.options, identify=True), f"read {url}")
    stamp = f"{file.size}-{file.version}" if file.version else BY_CONTENT + file.digest
    return InputFile(url, file.size, stamp, ranges=file.ranges)


def web_reader(source: Source, client: Client, file: InputFile) -> web.WebReader:
    version = "" if file.stamp.startswith(BY_CONTENT) else file.stamp.partition("-")[2]
    described = web.WebFile(file.url, file.size, version, file.ranges)
    if source.hf:
        return web.WebReader(described, client.options, functools.partial(retrying, url=file.url))
    return web.WebReader(described, client.options, functools.partial(client.retrying, what=f"read {file.url}"))
