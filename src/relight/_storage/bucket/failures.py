"""What one of obstore's errors means, in words that hold no secret.

Its own text is never passed on whole: a store's reply quotes the request, with its key id and session token.
"""

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

from obstore.exceptions import AlreadyExistsError, NotModifiedError, PreconditionError


class Kind(enum.Enum):
    """The kinds of failure. The value of each is the advice that ends its message."""

    MISSING = "Another process may have deleted it."
    CHANGED = "Another process may be writing there."
    NO_BUCKET = "Check the bucket's name and the endpoint; relight doesn't create buckets."
    REFUSED = "Check the credentials, and that they may list, read, write and delete there."
    BUSY = "The store kept failing: try again later."
    UNREACHABLE = "Check the endpoint and the network, and that credentials are set."
    OTHER = "Check the region, the endpoint and storage_options."


class Failure(NamedTuple):
    """Why a request failed, in a form that is safe to show."""

    kind: Kind
    status: int | None  # The HTTP status, if the store answered with one.
    cause: str

    @property
    def may_pass(self) -> bool:
        return self.kind in (Kind.BUSY, Kind.UNREACHABLE)


# It reads "status code: 404 Not Found", or "(code: 404" from inside one of Azure's batches.
_STATUS = re.compile(r"(?:status |\()code: (?P<number>\d{3})(?P<phrase>[A-Za-z ]*)")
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
        return Failure(_kind(error, status, code), status, f"the store answered {status} {name}".rstrip())
    if code:  # S3 reports some failures in the body of a 200.
        return Failure(Kind.BUSY, None, f"the store answered {code}")
    if _TRANSPORT.search(text):
        return Failure(Kind.UNREACHABLE, None, _describe_silence(text, details))
    return Failure(_kind(error, None, code), None, redact(text, secrets))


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
    if isinstance(error, AlreadyExistsError | PreconditionError | NotModifiedError):
        # S3 answers 409 to a conditional write that met another in flight, whether or not that one succeeds.
        return Kind.BUSY if code == "ConditionalRequestConflict" else Kind.CHANGED
    if status is None:
        return Kind.OTHER
    if status == 404 and isinstance(error, FileNotFoundError):
        return Kind.MISSING
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        return Kind.REFUSED
    timed_out = status == 408 or code == "RequestTimeout"
    is_throttled = status == 429
    # "Not implemented" and "insufficient storage" don't pass by waiting.
    is_server_fault = status >= 500 and status not in (501, 507)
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
