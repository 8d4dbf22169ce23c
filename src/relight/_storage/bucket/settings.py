"""Turns `storage_options` and the environment into obstore's arguments."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from relight._base.errors import StorageError
from relight._storage.bucket import aws, azure, google
from relight._storage.bucket.credentials import Options, Provider, is_true
from relight._storage.urls import BucketUrl, Cloud

_FIND_ACCESS = {"aws": aws.find_access, "google": google.find_access, "azure": azure.find_access}
_PREFIX = re.compile(r"^(aws|google|azure_storage|azure)_")
# Maps fsspec's spellings and obstore's synonyms to one name each. An option that maps to None is dropped.
_SPELLINGS: dict[Cloud, dict[str, str | None]] = {
    "aws": {
        "key": "access_key_id",
        "username": "access_key_id",
        "secret": "secret_access_key",
        "password": "secret_access_key",
        "token": "session_token",
        "endpoint_url": "endpoint",
        "endpoint_url_s3": "endpoint",
        "region_name": "region",
        "requester_pays": "request_payer",
        "anon": "skip_signature",
        "use_ssl": None,
    },
    "google": {"endpoint_url": "base_url", "endpoint": "base_url", "anon": "skip_signature", "project": None},
    "azure": {
        "endpoint_url": "endpoint",
        "sas_token": "sas_key",
        "access_key": "account_key",
        "anon": "skip_signature",
    },
}
# obstore forgets that it has read these from the environment once it is given `client_options`.
_CLIENT_SETTINGS = ("allow_invalid_certificates", "connect_timeout", "proxy_url", "read_timeout", "timeout")
_SECRET = re.compile(r"key|secret|token|password|connection_string|headers")
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", re.ASCII)


@dataclass(frozen=True, repr=False)
class BucketSettings:
    """The arguments for one of obstore's stores. They hold credentials, which is why there is no repr."""

    config: Options
    client_options: Options
    retry_config: Options
    credential_provider: Provider | None  # The user's own.
    sign_in: Callable[[], Provider] | None = field(compare=False)  # See `Access`, as for `advice`.
    advice: str
    chosen: Options  # What the user has set anywhere, which our defaults must leave alone.
    secrets: frozenset[str]  # The values that no message may show.


def resolve(url: BucketUrl, options: Mapping[str, Any]) -> BucketSettings:
    """Works out the settings for a bucket from all the places where a user can give them. It sends no request.

    `options` win over the URL, and both over the environment, which obstore also reads by itself. In this package,
    `given` is what came from the first two, and `ambient` is what came from the environment.
    """
    cloud = url.cloud
    given: Options = url.options | _respelled(cloud, options)
    variables = {name: value for name, value in os.environ.items() if name.startswith(f"{cloud.upper()}_")}
    ambient = _respelled(cloud, dict(sorted(variables.items())))
    client_options = dict(given.pop("client_options", {}))
    retry_config = dict(given.pop("retry_config", {}))
    provider = given.pop("credential_provider", None)
    if provider is not None:
        if not callable(provider):
            raise ValueError(f"the credential_provider for {url.root} must be a function that returns credentials")
        if region := getattr(provider, "config", {}).get("region"):
            given.setdefault("region", region)

    access = _FIND_ACCESS[cloud](url, given, ambient, provider is not None)
    config = dict(access.config)
    sign_in = access.sign_in if provider is None else lambda: provider
    ca_bundle = config.pop("ca_bundle", ambient.get("ca_bundle"))
    merged = ambient | client_options | config
    endpoint = _checked_endpoint(url, merged)
    if str(endpoint).startswith("http://"):
        config["allow_http"] = is_true(merged.get("allow_http", True))
    elif ca_bundle:
        client_options.setdefault("root_certificate", _read_certificates(ca_bundle))
    if client_options:
        client_options = {name: ambient[name] for name in _CLIENT_SETTINGS if name in ambient} | client_options
    if cloud == "aws" and "endpoint" in config:
        config["aws_endpoint_url_s3"] = endpoint  # Otherwise the environment variable of that name would win.
    secrets = _secrets_in(ambient) | _secrets_in(config)
    chosen = ambient | client_options | config
    return BucketSettings(config, client_options, retry_config, provider, sign_in, access.advice, chosen, secrets)


def _read_certificates(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read()
    except OSError as error:
        raise StorageError(f"Could not read the certificates in {path}: {error.strerror}. Check ca_bundle.") from None


def _checked_endpoint(url: BucketUrl, options: Options) -> object:
    """Returns the endpoint, if one is set. Messages may show it, so it must hold no credentials."""
    name = "base_url" if url.cloud == "google" else "endpoint"
    endpoint = options.get(name)
    if endpoint and not _ENDPOINT.fullmatch(str(endpoint)):
        raise ValueError(f"the endpoint for {url.root} must look like 'https://host:port', with no password or '?'")
    return endpoint


def _secrets_in(options: Options) -> frozenset[str]:
    return frozenset(str(value) for name, value in options.items() if _SECRET.search(name))


def _respelled(cloud: Cloud, options: Mapping[str, Any]) -> Options:
    """Returns the options under obstore's names, with nested ones flattened and empty ones left out."""
    result: Options = {}
    for name, value in options.items():
        short = _PREFIX.sub("", str(name).lower())
        if value is None or value == "":
            continue
        if short in ("client_kwargs", "config"):
            result |= _respelled(cloud, value)
        elif short == "verify" and isinstance(value, bool):
            result["allow_invalid_certificates"] = not value
        elif short == "verify":
            result["ca_bundle"] = value
        else:
            spelling = _SPELLINGS[cloud].get(short, short)
            if spelling:
                result[spelling] = value
    return result
