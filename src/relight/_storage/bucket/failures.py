"""What one of obstore's errors means, in words that hold no secret.

Its own text is never passed on whole: a store's reply quotes the request, with its key id and session token.
"""

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

from obstore.exceptions import AlreadyExistsError, NotModifiedError, PreconditionError


class Kind(enum.Enum):
    """Each value is the advice that goes with it."""

    MISSING = "Another process may have deleted it."
    CHANGED = "Another process may be writing there."
    NO_BUCKET = "Check the bucket's name and the endpoint; relight doesn't create buckets."
    REFUSED = "Check the credentials, and that they may list, read, write and delete there."
    BUSY = "The store kept failing: try again later."
    UNREACHABLE = "Check the endpoint and the network, and that credentials are set."
    OTHER = "Check the region, the endpoint and storage_options."


class Failure(NamedTuple):
    kind: Kind
    status: int | None
    cause: str

    @property
    def may_pass(self) -> bool:
        return self.kind in (Kind.BUSY, Kind.UNREACHABLE)


_STATUS = re.compile(r"(?:status |\()code: (\d{3})([A-Za-z ]*)")  # the second is from inside Azure's batches
_CODE = re.compile(r"<Code>(\w+)</Code>")
_TRANSPORT = re.compile(r"HTTP error|error (sending|decoding|reading)|body error|request or response body", re.I)
_SYSTEM_MESSAGE = re.compile(r'message: "([\w ]+)"|(TimedOut|dns error|InvalidCertificate|IncompleteMessage)')
_URL = re.compile(r"(\w+://)(?:[^\s/]*@)?([^\s/?]*)\S*")


def diagnose(error: BaseException, secrets: Iterable[str]) -> Failure:
    text, _, details = str(error).partition("\n\nDebug source:")
    found, code = _STATUS.search(text), _CODE.search(text)
    status, name = int(found[1]) if found else None, code[1] if code else ""
    if found:
        cause = f"the store answered {status} {name or found[2].strip()}".rstrip()
    elif name:  # S3 reports some failures in the body of a 200
        return Failure(Kind.BUSY, None, f"the store answered {name}")
    elif _TRANSPORT.search(text):
        reason, host = _SYSTEM_MESSAGE.search(details), _URL.search(text)
        cause = f"no answer from {host[2] if host else 'the store'}"
        return Failure(Kind.UNREACHABLE, None, f"{cause} ({reason[1] or reason[2]})" if reason else cause)
    else:
        cause = redact(text, secrets)
    return Failure(_kind(error, status, name), status, cause)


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
    if status in (408, 429) or (status >= 500 and status not in (501, 507)) or code == "RequestTimeout":
        return Kind.BUSY
    return Kind.OTHER


def redact(text: str, secrets: Iterable[str]) -> str:
    """The first line, less the secrets, anything quoted, and all of a URL but its host."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z]){re.escape(secret)}", "***", text)
    return re.sub(r'".*"', "***", _URL.sub(r"\1\2", text.partition("\n")[0])).rstrip(". ")
