"""Finds the credentials for Google Cloud Storage, through google-auth where that is installed."""

import functools
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from datetime import UTC
from typing import Any

from relight._base.errors import StorageError
from relight._storage.bucket.credentials import (
    Access,
    CredentialsError,
    Options,
    Provider,
    how_to_install,
    is_installed,
    is_true,
)
from relight._storage.urls import BucketUrl

_NEEDS_GOOGLE_AUTH = how_to_install("google-auth", "google")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_OBSTORES_OWN = {"bearer_token", "service_account", "service_account_path", "service_account_key"}
_KINDS_THAT_OBSTORE_READS = ("service_account", "authorized_user")
_USUAL_FILE = "~/.config/gcloud/application_default_credentials.json"


def find_access(url: BucketUrl, given: Options, ambient: Options, has_provider: bool) -> Access:
    """Completes the options that the user has `given`. `ambient` is what the environment says."""
    config = {name: value for name, value in given.items() if name != "token"}
    config = _translate_token(given.get("token")) | config
    merged = ambient | config
    if has_provider or not _OBSTORES_OWN.isdisjoint(merged):
        return Access(config)
    if is_true(merged.get("skip_signature")):
        # It is never asked. Without a provider, obstore would read the default credentials, and may refuse them.
        return Access(config, lambda: lambda: {"token": ""})
    if is_installed("google.auth") and is_installed("requests"):
        return Access(config, functools.partial(_sign_in, config.get("application_credentials")))
    kind = _kind_of(merged.get("application_credentials", _USUAL_FILE))
    if kind is None:
        return Access(config, advice=f"The machine's own identity was used. Any other kind {_NEEDS_GOOGLE_AUTH}")
    if kind not in _KINDS_THAT_OBSTORE_READS:
        raise StorageError(f"The credentials for {url.root} are of the type {kind!r}, which {_NEEDS_GOOGLE_AUTH}")
    return Access(config)


def _translate_token(token: object) -> Options:
    """Translates gcsfs's `token`, which is a keyword, a service account's key, a key file or a bearer token."""
    if token in (None, "google_default", "cloud"):
        return {}
    if token == "anon":
        return {"skip_signature": True}
    if isinstance(token, Mapping):
        return {"service_account_key": json.dumps(dict(token))}
    if not isinstance(token, str | os.PathLike):
        raise TypeError("storage_options['token'] must be a str, a path or a dict: pass objects as credential_provider")
    path = os.path.expanduser(token)
    is_file = path.endswith(".json") or os.path.isfile(path)
    if is_file:
        return {"application_credentials": path}
    return {"bearer_token": token}


def _kind_of(path: str) -> object:
    """Returns the type that a file of credentials names. If it can't be read, obstore will say why."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return json.load(file)["type"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _sign_in(path: str | None) -> Provider:
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import Request

    library: Any = google.auth
    # The scopes are added afterwards. With them the library would look up the project, which takes more rights.
    try:
        found, _ = library.load_credentials_from_file(path) if path else library.default()
    except DefaultCredentialsError:
        if path or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return _ask_gcloud
    credentials = with_scopes_if_required(found, _SCOPES)

    def provide() -> Options:
        if not credentials.valid:
            credentials.refresh(Request())
        end = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": end}

    return provide


def _ask_gcloud() -> Options:
    """`gcloud auth login` signs in only the command line, and google-auth doesn't look there."""
    gcloud = shutil.which("gcloud")
    if gcloud:
        command = [gcloud, "auth", "print-access-token"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        if done.returncode == 0:
            return {"token": done.stdout.strip()}
    raise CredentialsError(
        "there are no credentials. Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, "
        "or pass storage_options; {'anon': True} reads a public bucket"
    )
