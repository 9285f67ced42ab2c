"""Calls to huggingface_hub, under the same attempts as any other request of ours.

The library has retries of its own, which cannot be turned off and would multiply with ours. So a hook on its HTTP
client takes each failing status of our requests out of its hands. Broken connections in a listing or a download stay
with the library, which can resume them, and are not tried again once it gives up.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import httpx

from train_io.store.hub import endpoint
from train_io.store.web import ANSWER_SECONDS, CONNECT_SECONDS, raise_if_busy
from wdsprep import __version__
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.sources.find import web
from wdsprep.sources.find.hub import settings

T = TypeVar("T")


class Client:
    def __init__(self, name: str, source: Source, dataset: str) -> None:
        self._setting, self._dataset, self._revision = f"sources.{name}", dataset, source.revision or "main"
        headers = source.storage_options.get("headers")
        self.api = HfApi(endpoint(), library_name="wdsprep", library_version=__version__, headers=headers)

    def ask(
        self, call: Callable[[], T], what: str, attempts: int = web.ATTEMPTS, stop: threading.Event | None = None
    ) -> T:
        """The result of a call to `api`. `what` names the dataset or the file for messages."""
        if settings.is_offline():
            raise not_cached(what)

        def attempt() -> T:
            hooks = get_session().event_hooks  # Anew each time, as the library replaces its client now and then.
            if _raise_passing_status not in hooks["response"]:
                hooks["request"].append(_set_timeout)
                hooks["response"].append(_raise_passing_status)
            try:
                return call()
            except (HfHubHTTPError, LocalEntryNotFoundError, httpx.RequestError) as error:
                raise self._explain(error, what) from None

        return web.retrying(attempt, what, attempts, stop)

    def _explain(self, error: Exception, what: str) -> WdsprepError:
        reason = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if not isinstance(reason, HfHubHTTPError):
            return web.Unreachable(f"cannot read {what}: {reason}. Check the connection, and try again")
        code, status = reason.response.headers.get("X-Error-Code"), reason.response.status_code
        if code == "RevisionNotFound":
            problem = f"{self._dataset} has no revision {self._revision}"
            return WdsprepError(f"{self._setting}.revision: {problem}. Correct it")
        problem = f"{self._setting}.hf: the Hub answers {status} for {what}"
        if code == "GatedRepo":
            return WdsprepError(f"{problem}, which is gated. {settings.ACCESS_FIX}")
        return WdsprepError(f"{problem}. Check the name. {settings.ACCESS_FIX}")


def not_cached(what: str) -> WdsprepError:
    return WdsprepError(
        f"{what} is not in the cache, or is damaged there, and HF_HUB_OFFLINE or the like is set. Run once online, "
        "without a limit; or fetch the dataset with hf download; or give hf: a folder that holds it"
    )


def _is_ours(request: httpx.Request) -> bool:
    return request.headers.get("user-agent", "").startswith("wdsprep/")


def _set_timeout(request: httpx.Request) -> None:
    """The library would wait for ever on a listing."""
    if _is_ours(request) and request.extensions["timeout"]["read"] is None:
        request.extensions["timeout"] = httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS).as_dict()


def _raise_passing_status(response: httpx.Response) -> None:
    if _is_ours(response.request):
        raise_if_busy(response.status_code, response.headers)
