"""The connection to one bucket. Every request goes through `Client.call`, which retries and translates."""

import functools
import math
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

from obstore.exceptions import UnknownConfigurationKeyError
from obstore.store import AzureStore, GCSStore, S3Store

from relight._base.errors import StorageError
from relight._storage.bucket.failures import Failure, Kind, diagnose
from relight._storage.bucket.settings import BucketSettings
from relight._storage.retry import Backoff
from relight._storage.urls import BucketUrl

T = TypeVar("T")
Store = S3Store | GCSStore | AzureStore

_STORES: dict[str, Callable[..., Store]] = {"aws": S3Store, "google": GCSStore, "azure": AzureStore}
_PATIENCE = timedelta(seconds=20)  # How long a failing request is retried.
# A store that has never answered is more likely misnamed than down for a moment.
_FIRST_PATIENCE = timedelta(seconds=3)
_BULK_RETRIES = {
    "max_retries": 12,
    "retry_timeout": timedelta(seconds=150),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=3), "base": 4},
}


class RequestError(Exception):
    """A request failed in a way that its caller said it would handle."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Client:
    """Owns obstore's connections to one bucket, which all the folders under one URL share. Any thread may use it.

    `store` is for requests whose reply starts at once, so that silence soon counts as a failure. obstore doesn't
    retry on it, because `call` does.
    """

    def __init__(self, url: BucketUrl, settings: BucketSettings) -> None:
        self.url = url
        self._settings = settings
        self._answered = False
        defaults = {"read_timeout": "8s", "timeout": "10m"}
        if url.cloud == "aws":
            # A plain DELETE has a status of its own to retry on, and every S3-like store has it.
            defaults["disable_bulk_delete"] = "true"
        self.store = self._build(defaults, {"max_retries": 0})
        _ForkGuard.clients.add(self)

    @functools.cached_property
    def bulk_store(self) -> Store:
        """The connection for uploads and copies. It retries by itself, since only obstore can resend one part."""
        return self._build({"timeout": "2m"}, _BULK_RETRIES | self._settings.retry_config)

    def reaches_same_bucket(self, other: "Client") -> bool:
        return self.url.root == other.url.root and self._settings == other._settings

    def call(self, doing: str, path: str, request: Callable[[], T], *handled: Kind, retry: bool = True) -> T:
        """Makes a request, and repeats it while it fails in a way that may pass, unless `retry` is off.

        Raises `RequestError` for the `handled` kinds of failure. Any other is a `StorageError` that starts with
        "Could not {doing} {path}".
        """
        _ForkGuard.check(path)
        backoff = None
        while True:
            try:
                result = request()
            except BaseException as error:
                # A panic in obstore's Rust code is no `Exception`, and its class can't be imported.
                is_panic = type(error).__name__ == "PanicException"
                if not (isinstance(error, Exception) or is_panic):
                    raise
                failure = diagnose(error, self._settings.secrets)
            else:
                self._answered = True
                return result
            if failure.status is not None:
                self._answered = True
            # Raising outside the `except` keeps obstore's error, and its secrets, out of our error's `__context__`.
            if failure.kind in handled:
                raise RequestError(failure)
            backoff = backoff or Backoff()
            worth_retrying = retry and failure.may_pass
            if not worth_retrying or not self._pause(backoff):
                raise StorageError(f"Could not {doing} {path}: {failure.cause}. {failure.kind.value}")

    def _pause(self, backoff: Backoff) -> bool:
        """Sleeps before another attempt, or returns False if the user's limits or ours allow no more."""
        chosen = self._settings.retry_config
        if backoff.pauses >= chosen.get("max_retries", math.inf):
            return False
        default_patience = _PATIENCE if self._answered else _FIRST_PATIENCE
        patience = chosen.get("retry_timeout", default_patience)
        return backoff.pause(patience.total_seconds())

    def _build(self, defaults: dict[str, str], retries: dict[str, Any]) -> Store:
        """Makes a connection. The user's settings win over `defaults`, and `retries` win over the user's."""
        settings = self._settings
        unchosen = {name: value for name, value in defaults.items() if name not in settings.chosen}
        try:
            return _STORES[self.url.cloud](
                self.url.bucket,
                config=unchosen | settings.config,
                client_options=settings.client_options or None,
                retry_config=settings.retry_config | retries,
                credential_provider=settings.credential_provider,
            )
        except Exception as error:
            wrong_argument = isinstance(error, UnknownConfigurationKeyError | TypeError | ValueError)
            cause = diagnose(error, settings.secrets).cause
        if wrong_argument:
            raise ValueError(f"storage_options don't suit {self.url.root}: {cause}")
        raise StorageError(f"Could not set up {self.url.root}: {cause}. Check storage_options and the environment.")


class _ForkGuard:
    """Refuses requests in a process that was forked after its parent had made one.

    obstore's threads don't survive a fork, and a request in the child would wait for them for ever.
    """

    clients: ClassVar[weakref.WeakSet[Client]] = weakref.WeakSet()
    inherited: tuple[Client, ...] = ()
    first_user: int | None = None  # The pid of the process that started obstore's threads.

    @classmethod
    def check(cls, path: str) -> None:
        cls.first_user = cls.first_user or os.getpid()
        if cls.first_user != os.getpid():
            raise StorageError(
                f"Could not reach {path} from a process that was forked after its parent had used an object store. "
                "Start it with multiprocessing's 'spawn' or 'forkserver' method."
            )

    @classmethod
    def after_fork(cls) -> None:
        # The child keeps its clients alive: freeing one could need a lock that a lost thread holds.
        cls.inherited = tuple(cls.clients)


os.register_at_fork(after_in_child=_ForkGuard.after_fork)
