"""Which errors of a store may pass.

Errors are told by their names and attributes, so that reading from a disk imports none of the stores' libraries.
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
    UNCLEAR = enum.auto()  # A refusal or a wrong answer that may or may not last.


class PassingError(Exception):
    """A failure that may be gone at the next attempt. `asked_seconds` is the pause that the server has asked for."""

    def __init__(self, problem: str, fault: Fault, asked_seconds: float = 0) -> None:
        super().__init__(problem)
        self.fault, self.asked_seconds = fault, asked_seconds


class Reply(NamedTuple):
    status: int
    code: str  # The store's name for the error, if it gave one.

    @property
    def lacks_reason(self) -> bool:
        """A reply to HEAD has no body, so botocore gives its status as the code."""
        return self.status in (400, 403) and self.code == str(self.status)


# The codes in the stores' replies, and the classes of their libraries' errors.
_NAMES_OF_FAULT = {
    Fault.NO_KEYS: (
        *("NoCredentialsError", "CredentialRetrievalError", "TokenRetrievalError"),  # botocore
        *("DefaultCredentialsError", "RefreshError"),  # Google
        *("ClientAuthenticationError", "CredentialUnavailableError"),  # Azure
    ),
    Fault.BAD_KEYS: (
        *("InvalidAccessKeyId", "SignatureDoesNotMatch", "RequestTimeTooSkewed", "AuthenticationFailed"),
        *("ExpiredToken", "ExpiredTokenException", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
        *("UnauthorizedSSOTokenError", "SSOTokenLoadError"),
        *("PartialCredentialsError", "ProfileNotFound", "ConfigParseError"),  # Also while a file is being rewritten.
    ),
    Fault.BUSY: ("RequestTimeout", "IncompleteBody"),
    Fault.UNCLEAR: ("BadDigest", "XAmzContentSHA256Mismatch"),
    Fault.PERMANENT: ("ParamValidationError",),
}
_FAULT_OF_NAME = {name: fault for fault, names in _NAMES_OF_FAULT.items() for name in names}
_FAULT_OF_STATUS = {401: Fault.BAD_KEYS, 408: Fault.BUSY, 409: Fault.UNCLEAR, 429: Fault.BUSY, 501: Fault.PERMANENT}
_PERMANENT_TYPES = (
    *(PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError),
    *(ImportError, NotImplementedError, TypeError, ValueError, MemoryError),  # A wrong scheme, option or size.
)
_PERMANENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ELOOP}


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, PassingError):
        return error.fault
    reply = reply_of(error)
    name = reply.code if reply else type(error).__name__
    if name in _FAULT_OF_NAME:
        return _FAULT_OF_NAME[name]
    if reply:
        return Fault.UNCLEAR if reply.lacks_reason else fault_of_status(reply.status)
    is_permanent = (
        isinstance(error, _PERMANENT_TYPES)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or str(error).startswith("Forbidden: ")  # All that gcsfs keeps of a 403.
    )
    return Fault.PERMANENT if is_permanent else Fault.SILENT


def fault_of_status(status: int) -> Fault:
    return _FAULT_OF_STATUS.get(status, Fault.BUSY if status >= 500 else Fault.PERMANENT)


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
