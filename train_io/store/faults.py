"""What the error of a store's library says about trying again.

Errors are told by their names and attributes, so that reading from a disk imports none of those libraries.
"""

import enum
import errno
from typing import NamedTuple


class Fault(enum.Enum):
    PERMANENT = enum.auto()  # The same request would fail again.
    BUSY = enum.auto()  # The store is there, and says that it cannot serve now.
    SILENT = enum.auto()  # No whole answer came: an outage, or a wrong address.
    NO_KEYS = enum.auto()  # No credentials were found.
    BAD_KEYS = enum.auto()  # The store refuses the credentials themselves: they have expired, or were always wrong.
    UNCLEAR = enum.auto()  # A refusal that may or may not last.


class Reply(NamedTuple):
    status: int
    code: str  # The store's name for the error, if it gave one.

    @property
    def lacks_reason(self) -> bool:
        """A reply to HEAD has no body, so botocore gives its status as the code."""
        return self.status in (400, 403) and self.code == str(self.status)


_PERMANENT_TYPES = (
    *(PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError),
    *(ImportError, NotImplementedError, TypeError, ValueError, MemoryError),  # A wrong scheme, option or size.
)
_PERMANENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ELOOP}
_NO_KEYS_NAMES = {
    *("NoCredentialsError", "CredentialRetrievalError", "TokenRetrievalError"),  # botocore
    *("DefaultCredentialsError", "RefreshError"),  # Google
    *("ClientAuthenticationError", "CredentialUnavailableError"),  # Azure
}
_BAD_KEYS_NAMES = {
    *("PartialCredentialsError", "ProfileNotFound", "ConfigParseError"),  # Also while a file is being rewritten.
    *("UnauthorizedSSOTokenError", "SSOTokenLoadError"),
}
_BAD_KEYS_CODES = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "RequestTimeTooSkewed", "AuthenticationFailed"),
    *("ExpiredToken", "ExpiredTokenException", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
}
_BUSY_CODES = {"RequestTimeout", "IncompleteBody"}  # Both have status 400, as have the next two.
_UNCLEAR_CODES = {"BadDigest", "XAmzContentSHA256Mismatch"}


def fault_of(error: BaseException) -> Fault:
    reply = reply_of(error)
    if reply:
        return _fault_of_reply(reply)
    name = type(error).__name__
    if name in _NO_KEYS_NAMES:
        return Fault.NO_KEYS
    if name in _BAD_KEYS_NAMES:
        return Fault.BAD_KEYS
    is_permanent = (
        isinstance(error, _PERMANENT_TYPES)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or name == "ParamValidationError"
        or str(error).startswith("Forbidden: ")  # All that gcsfs keeps of a 403.
    )
    return Fault.PERMANENT if is_permanent else Fault.SILENT


def is_busy(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _fault_of_reply(reply: Reply) -> Fault:
    if reply.status == 401 or reply.code in _BAD_KEYS_CODES:
        return Fault.BAD_KEYS
    if is_busy(reply.status) or reply.code in _BUSY_CODES:
        return Fault.BUSY
    if reply.status == 409 or reply.code in _UNCLEAR_CODES or reply.lacks_reason:
        return Fault.UNCLEAR
    return Fault.PERMANENT


def reply_of(error: BaseException) -> Reply | None:
    """The store's failing reply, if the error stems from one."""
    for link in (error, error.__cause__):  # File systems turn their clients' errors into OSErrors.
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            code = response.get("Error", {}).get("Code")
        elif type(link).__name__ == "HttpError":  # gcsfs's. Elsewhere, a `code` need not come from the store.
            status, code = getattr(link, "code", None), None
        else:
            status = getattr(link, "status", None) or getattr(response, "status_code", None)
            code = getattr(link, "error_code", None)
        if isinstance(status, int) and status >= 300:
            return Reply(status, code or "")
    return None
