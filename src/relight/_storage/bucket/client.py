"""The connection to one bucket. Every request goes through `Client.call`, which retries and translates."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

from obstore.exceptions import UnknownConfigurationKeyError
from obstore.store import AzureStore, GCSStore, S3Store

from relight._base.errors import StorageError
from relight._storage import obstore_forks
from relight._storage.bucket import regions
from relight._storage.bucket.credentials import Credentials, Options, is_true
from relight._storage.bucket.failures import Failure, Kind, diagnose, diagnose_sign_in
from relight._storage.bucket.settings import BucketSettings
from relight._storage.retry import Backoff, RenewedCredentialsError
from relight._storage.urls import BucketUrl

T = TypeVar("T")
Store = S3Store | GCSStore | AzureStore

_STORES: dict[str, Callable[..., Store]] = {"aws": S3Store, "google": GCSStore, "azure": AzureStore}
_PATIENCE = timedelta(seconds=20)  # How long a failing request is retried.
# A store that has never answered is more likely misnamed than down for a moment.
_FIRST_PATIENCE = timedelta(seconds=3)
_USUAL_LATENCY = 0.02  # seconds. It is that of the clouds' stores, and stands in until a request has been timed.
_LEAST_LATENCY = 0.006  # seconds. However near a store is, it takes a while to find and send a large range.
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "InvalidRegion")
_BULK_RETRIES = {
    "max_retries": 12,
    "retry_timeout": timedelta(seconds=150),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=3), "base": 4},
}


class RequestError(Exception):
    """A request failed in a way that its caller said it would handle."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class RefusedError(StorageError):
    """The store doesn't allow these credentials to make the request."""


class Client:
    """Owns obstore's connections to one bucket, which all the folders under one URL share. Any thread may use it.

    `store` is for requests whose reply starts at once, so that silence soon counts as a failure. obstore doesn't
    retry on it, because `call` does. The connections are replaced when credentials expire or the bucket turns out to
    be in another region, so a request has to look them up each time that it is made.

    Attributes:
        has_conditional_writes: False once the store has said that it has none.
        quotes_tags: False once the store has shown that it wants `If-Match` without the quotes.
        emptied: The names of the folders that should be gone by now, by the key of their parent.
    """

    def __init__(self, url: BucketUrl, settings: BucketSettings) -> None:
        self.url = url
        self.has_conditional_writes = settings.chosen.get("conditional_put") != "disabled"
        self.quotes_tags = True
        self.emptied: dict[str, set[str]] = {}
        self._settings = settings
        self._answered = False
        self._quickest_answer = math.inf  # seconds
        self._credentials = Credentials(settings.sign_in) if settings.sign_in else None
        for name in ("config", "prefix"):  # obstore takes settings from these attributes of a provider.
            if hasattr(settings.credential_provider, name):
                setattr(self._credentials, name, getattr(settings.credential_provider, name))
        self._reconnecting = threading.Lock()
        self._moved: Options | None = None  # The settings for the bucket's real region, once that has been asked.
        self._bulk_store: Store | None = None
        self._connect()
        _ForkGuard.clients.add(self)

    @property
    def latency(self) -> float:
        """How many seconds a request takes at least. The quickest one so far is the least swayed by load or size."""
        if self._quickest_answer == math.inf:
            return _USUAL_LATENCY
        return max(self._quickest_answer, _LEAST_LATENCY)

    @property
    def bulk_store(self) -> Store:
        """The connection for uploads and copies. It retries by itself, since only obstore can resend one part."""
        with self._reconnecting:
            if self._bulk_store is None:
                self._bulk_store = self._build({"timeout": "2m"}, _BULK_RETRIES | self._settings.retry_config)
            return self._bulk_store

    def reaches_same_bucket(self, other: "Client") -> bool:
        return self.url.root == other.url.root and self._settings == other._settings

    def call(self, doing: str, path: str, request: Callable[[], T], *handled: Kind, retry: bool = True) -> T:
        """Makes a request, and repeats it while it fails in a way that may pass, unless `retry` is off.

        Raises `RequestError` for the `handled` kinds of failure. Any other is a `StorageError` that starts with
        "Could not {doing} {path}". With `retry` off, it is a `RenewedCredentialsError` if starting again may help.
        """
        _ForkGuard.check(path)
        backoff = None
        has_renewed = False
        while True:
            store = self.store
            failure = self._sign_in()
            if failure is None:
                try:
                    began = time.perf_counter()
                    result = request()
                except BaseException as error:
                    # A panic in obstore's Rust code is no `Exception`, and its class can't be imported.
                    is_panic = type(error).__name__ == "PanicException"
                    if not (isinstance(error, Exception) or is_panic):
                        raise
                    failure = diagnose(error, self._secrets())
                else:
                    self._answered = True
                    if retry:  # The others may only hand a part to obstore, and hear nothing from the store.
                        self._quickest_answer = min(self._quickest_answer, time.perf_counter() - began)
                    return result
            if failure.status is not None:
                self._answered = True
            if self._follow_redirect(failure, store) and retry:
                continue
            if failure.may_be_expiry and (not has_renewed or self._may_pass(failure)):
                self._renew(store)
                if not retry:
                    raise RenewedCredentialsError(self._describe(doing, path, failure))
                if not has_renewed:
                    has_renewed = True
                    continue
            # Raising outside the `except` keeps obstore's error, and its secrets, out of our error's `__context__`.
            if failure.kind in handled:
                raise RequestError(failure)
            backoff = backoff or Backoff()
            worth_retrying = retry and self._may_pass(failure)
            if not worth_retrying or not self._pause(backoff):
                error_class = RefusedError if failure.kind is Kind.REFUSED else StorageError
                raise error_class(self._describe(doing, path, failure))

    def _sign_in(self) -> Failure | None:
        """Fetches credentials if they are due. obstore would do that too, but would garble the error."""
        if self._credentials and not is_true(self._settings.chosen.get("skip_signature")):
            try:
                self._credentials()
            except Exception as error:
                return diagnose_sign_in(error, self._secrets())
        return None

    def _may_pass(self, failure: Failure) -> bool:
        if failure.kind in (Kind.EXPIRED, Kind.NO_CREDENTIALS):
            # Whatever has issued credentials before may only be late with the next ones.
            return self._credentials is not None and self._credentials.have_worked
        return failure.may_pass

    def _renew(self, refused: Store) -> None:
        """Drops the credentials, unless another thread has done so since the request was `refused`."""
        with self._reconnecting:
            if self.store is refused:
                if self._credentials:
                    self._credentials.forget()
                self._connect()  # Those that obstore has fetched by itself go with its connections.

    def _follow_redirect(self, failure: Failure, used: Store) -> bool:
        """Returns True if the request may have `used` the wrong region, and the connections now have the right one."""
        # A request that is signed for the wrong region, but reaches the right host, gets a 400.
        is_misdirected = failure.status == 400 and failure.code in ("", *_WRONG_REGION)
        if self.url.cloud != "aws" or not (failure.kind is Kind.MOVED or is_misdirected):
            return False
        chosen = self._settings.chosen
        with self._reconnecting:
            if self._moved is None:
                region = regions.find_region(self.url.bucket, chosen)
                if region == regions.region_in(chosen):
                    self._moved = {}
                elif region:
                    self._moved = regions.moved_to(region, chosen)
                    self._connect()
            return bool(self._moved) and self.store is not used

    def _describe(self, doing: str, path: str, failure: Failure) -> str:
        message = f"Could not {doing} {path}: {failure.cause}. {failure.kind.value}"
        if failure.kind in (Kind.REFUSED, Kind.UNREACHABLE, Kind.OTHER):
            return f"{message} {self._settings.advice}".rstrip()
        return message

    def _secrets(self) -> frozenset[str]:
        if self._credentials:
            return self._settings.secrets | self._credentials.secrets
        return self._settings.secrets

    def _connect(self) -> None:
        defaults = {"read_timeout": "8s", "timeout": "10m"}
        if self.url.cloud == "aws":
            # A plain DELETE has a status of its own to retry on, and every S3-like store has it.
            defaults["disable_bulk_delete"] = "true"
        self.store = self._build(defaults, {"max_retries": 0})
        self._bulk_store = None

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
                config=unchosen | settings.config | (self._moved or {}),
                client_options=settings.client_options or None,
                retry_config=settings.retry_config | retries,
                credential_provider=self._credentials,
            )
        except Exception as error:
            wrong_argument = isinstance(error, UnknownConfigurationKeyError | TypeError | ValueError)
            cause = diagnose(error, settings.secrets).cause
        if wrong_argument:
            raise ValueError(f"storage_options don't suit {self.url.root}: {cause}")
        raise StorageError(f"Could not set up {self.url.root}: {cause}. Check storage_options and the environment.")


class _ForkGuard:
    """Refuses requests in a process that was forked after its parent had made one.

    Other code can use obstore there (see `obstore_forks`), but our locks and uploads belong to the parent's threads.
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
        obstore_forks.start_threads()

    @classmethod
    def after_fork(cls) -> None:
        # The child keeps its clients alive: freeing one could need a lock that a lost thread holds.
        cls.inherited = tuple(cls.clients)


os.register_at_fork(after_in_child=_ForkGuard.after_fork)
