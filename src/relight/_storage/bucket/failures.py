"""What one of obstore's errors means, in words that hold no secret.

Its own text is never passed on whole: a store's reply quotes the request, with its key id and session token.
"""

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

from relight._storage.bucket.credentials import CredentialsError


class Kind(enum.Enum):
    """The kinds of failure. The value of each is the advice that ends its message."""

    MISSING = "Another process may have deleted it."
    CHANGED = "Another process may be writing there."
    NO_BUCKET = "Check the bucket's name and the endpoint; relight doesn't create buckets."
    REFUSED = "Check the credentials, and that they may list, read, write and delete there."
    EXPIRED = "The credentials have expired: renew them."
    NO_CREDENTIALS = "Check that the cloud's own command line can list the bucket."
    MOVED = "The bucket is in another region: set `region` in storage_options."
    UNSUPPORTED = "The store lacks a feature that this needs."
    BUSY = "The store kept failing: try again later."
    UNREACHABLE = "Check the endpoint and the network, and that credentials are set."
    OTHER = "Check the region, the endpoint and storage_options."


class Failure(NamedTuple):
    """Why a request failed, in a form that is safe to show."""

    kind: Kind
    status: int | None  # The HTTP status, if the store answered with one.
    cause: str
    code: str = ""  # The store's own name for the error.

    @property
    def may_pass(self) -> bool:
        return self.kind in (Kind.BUSY, Kind.UNREACHABLE)

    @property
    def may_be_expiry(self) -> bool:
        """Whether new credentials might help. The reply to a HEAD has no body, so it has only a status to go by."""
        if self.kind is Kind.REFUSED:
            return self.code not in _LACKS_THE_RIGHT
        return self.kind is Kind.EXPIRED or (self.status == 400 and not self.code)


# It reads "status code: 404 Not Found", or "(code: 404" from inside one of Azure's batches.
_STATUS = re.compile(r"(?:status |\()code: (?P<number>\d{3})(?P<phrase>[A-Za-z ]*)")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_LACKS_THE_RIGHT = ("AccessDenied", "AuthorizationPermissionMismatch")
# These go by name because a forked process may have two copies of obstore's classes.
_CONFLICTS = ("AlreadyExistsError", "PreconditionError", "NotModifiedError")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_TRANSPORT = re.compile(r"HTTP error|error (sending|decoding|reading)|body error|request or response body", re.I)
_SYSTEM_MESSAGE = re.compile(r'message: "([\w ]+)"|(TimedOut|dns error|InvalidCertificate|IncompleteMessage)')
_URL = re.compile(r"(?P<scheme>\w+://)(?:[^\s/]*@)?(?P<host>[^\s/?]*)\S*")


def diagnose(error: BaseException, secrets: Iterable[str]) -> Failure:
    """Works out what went wrong from the error's class and text, since obstore gives no status as a number."""
    text, _, details = str(error).partition("\n\nDebug source:")
    code_match = _CODE.search(text)
    code = code_match[1] if code_match else ""
    status_match = _STATUS.search(text)
    if status_match:
        status = int(status_match["number"])
        name = code or status_match["phrase"].strip()
        return Failure(_kind(error, status, code), status, f"the store answered {status} {name}".rstrip(), code)
    if "redirect without LOCATION" in text:
        return Failure(Kind.MOVED, 301, "the store answered with a redirect")
    if code:  # S3 reports some failures in the body of a 200.
        return Failure(Kind.BUSY, None, f"the store answered {code}")
    if _TRANSPORT.search(text):
        return Failure(Kind.UNREACHABLE, None, _describe_silence(text, details))
    return Failure(_kind(error, None, code), None, redact(text, secrets))


def diagnose_sign_in(error: BaseException, secrets: Iterable[str]) -> Failure:
    """Words the error of a cloud's library, or of the user's provider."""
    if isinstance(error, CredentialsError):
        return Failure(Kind.NO_CREDENTIALS, None, str(error))
    cause = f"fetching credentials failed with {type(error).__name__}: {redact(str(error), secrets)}"
    return Failure(Kind.NO_CREDENTIALS, None, cause)


def _describe_silence(text: str, details: str) -> str:
    """Says which host didn't answer, and what the system gave as the reason."""
    url = _URL.search(text)
    host = url["host"] if url else "the store"
    reason = _SYSTEM_MESSAGE.search(details)
    if reason:
        return f"no answer from {host} ({reason[1] or reason[2]})"
    return f"no answer from {host}"


def _kind(error: BaseException, status: int | None, code: str) -> Kind:
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return Kind.NO_BUCKET
    if type(error).__name__ in _CONFLICTS:
        # S3 answers 409 to a conditional write that met another in flight, whether or not that one succeeds.
        return Kind.BUSY if code == "ConditionalRequestConflict" else Kind.CHANGED
    if status == 501 or code == "NotImplemented":
        return Kind.UNSUPPORTED
    if status is None:
        return Kind.OTHER
    if status == 404 and isinstance(error, FileNotFoundError):
        return Kind.MISSING
    if code in _EXPIRED:
        return Kind.EXPIRED
    if status in (401, 403) or code == "InvalidToken":
        return Kind.REFUSED
    timed_out = status == 408 or code == "RequestTimeout"
    is_throttled = status == 429
    is_server_fault = status >= 500 and status != 507  # "Insufficient storage" doesn't pass by waiting.
    if timed_out or is_throttled or is_server_fault:
        return Kind.BUSY
    return Kind.OTHER


def redact(text: str, secrets: Iterable[str]) -> str:
    """Returns the first line of `text` without the secrets, anything quoted, and all of a URL but its host."""
    # The longest go first, in case one secret is a part of another.
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z]){re.escape(secret)}", "***", text)
    line = text.partition("\n")[0]
    line = _URL.sub(r"\g<scheme>\g<host>", line)
    line = re.sub(r'".*"', "***", line)
    return line.rstrip(". ")
