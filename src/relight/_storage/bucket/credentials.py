"""Credentials that expire: what a cloud's module finds, and the cache that fetches them again."""

import importlib.util
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

Options = dict[str, Any]
# Returns credentials in the form that obstore takes for the cloud: a dict, with "expires_at".
Provider = Callable[[], Mapping[str, Any]]

# A provider is asked this often whatever it claims, since some claim a lifetime that they don't know.
_LONGEST_HOLD = 300.0
_SHORTEST_HOLD = 5.0
_MARGIN = 300.0  # Seconds before their end at which credentials are replaced.


class Access(NamedTuple):
    """How to reach a bucket and sign for it.

    Attributes:
        config: obstore's settings.
        sign_in: Makes a provider that remembers nothing. Without it, obstore finds the credentials.
        advice: What to add to a failure, when a library that isn't installed might have found better credentials.
    """

    config: Options
    sign_in: Callable[[], Provider] | None = None
    advice: str = ""


class CredentialsError(Exception):
    """Credentials could not be had. The message is ours and holds no secret."""


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # The package above it is missing.
        return False


def how_to_install(library: str, extra: str) -> str:
    """Returns the end of a sentence that starts with what the library is needed for."""
    return f"needs {library}: run `pip install 'relight[{extra}]'`, or pass a credential_provider in storage_options."


def is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


class Credentials:
    """Owns the current credentials for one bucket. Our threads and obstore's may all use it.

    obstore takes it for a provider. Its own cache can't be emptied while an upload is going on, so it is told that
    everything is about to expire, and keeps coming back here.
    """

    def __init__(self, sign_in: Callable[[], Provider]) -> None:
        self._sign_in = sign_in
        self._provider: Provider | None = None
        self._lock = threading.Lock()
        self._current: Mapping[str, Any] | None = None
        self._ask_at = 0.0  # By the wall clock, which goes on while a machine is suspended.
        self.have_worked = False
        self.secrets: frozenset[str] = frozenset()

    def __call__(self) -> Mapping[str, Any]:
        with self._lock:
            if self._current is None or time.time() >= self._ask_at:
                self._current = self._fetch()
            return {**self._current, "expires_at": datetime.now(UTC) + timedelta(minutes=1)}

    def forget(self) -> None:
        """Drops what the store has refused, with whatever the cloud's library remembers of it."""
        with self._lock:
            self._current = None
            self._provider = None

    def _fetch(self) -> Mapping[str, Any]:
        try:
            self._provider = self._provider or self._sign_in()
            fetched = self._provider()
        except Exception:
            if self._current is None or _seconds_left(self._current) <= 0:
                raise
            # The service that issues them is down, but those in hand are still good.
            self._ask_at = time.time() + _SHORTEST_HOLD
            return self._current
        hold = min(_seconds_left(fetched) - _MARGIN, _LONGEST_HOLD)
        self._ask_at = time.time() + max(hold, _SHORTEST_HOLD)
        self.secrets = frozenset(value for value in fetched.values() if value and isinstance(value, str))
        self.have_worked = True
        return fetched


def _seconds_left(credentials: Mapping[str, Any]) -> float:
    end: datetime | None = credentials.get("expires_at")
    if end is None:
        return float("inf")
    return end.timestamp() - time.time()
