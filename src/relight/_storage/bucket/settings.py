"""Turns `storage_options` and the environment into obstore's arguments."""

import configparser
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from relight._base.errors import StorageError
from relight._storage.urls import BucketUrl, Cloud

Options = dict[str, Any]
Environment = Mapping[str, str]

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
# The fields of an Azure connection string, and obstore's names for them.
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_key",
    "usedevelopmentstorage": "use_emulator",
}
# With any of these, obstore can sign requests without an AWS profile.
_AWS_CREDENTIALS = (
    "access_key_id",
    "secret_access_key",
    "web_identity_token_file",
    "container_credentials_relative_uri",
    "container_credentials_full_uri",
)
_SECRET = re.compile(r"key|secret|token|password|connection_string|headers")
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", re.ASCII)


@dataclass(frozen=True, repr=False)
class BucketSettings:
    """The arguments for one of obstore's stores. They hold credentials, which is why there is no repr."""

    config: Options
    client_options: Options
    retry_config: Options
    credential_provider: Callable[[], Any] | None
    chosen: frozenset[str]  # The names that the user set anywhere, which our defaults must leave alone.
    secrets: frozenset[str]  # The values that no message may show.


def resolve(url: BucketUrl, options: Mapping[str, Any], environment: Environment) -> BucketSettings:
    """Works out the settings for a bucket from all the places where a user can give them.

    `options` win over the URL, and both over the environment, which obstore also reads by itself. In this file,
    `given` is what came from the first two, and `ambient` is what came from the environment.
    """
    cloud = url.cloud
    given: Options = url.options | _respelled(cloud, options)
    variables = {name: value for name, value in environment.items() if name.startswith(f"{cloud.upper()}_")}
    ambient = _respelled(cloud, dict(sorted(variables.items())))
    client_options = dict(given.pop("client_options", {}))
    retry_config = dict(given.pop("retry_config", {}))
    provider = given.pop("credential_provider", None)

    if cloud == "google":
        token = given.pop("token", None)
        config = _google_token(token) | given
    elif cloud == "azure":
        inherited = None if "account_name" in given else ambient.get("connection_string")
        connection_string = given.pop("connection_string", inherited)
        config = _azure_connection(connection_string) | given
    elif provider:
        config = given
    else:
        config = _with_aws_profile(given, ambient, url.root)
        has_keys_without_token = "access_key_id" in config and "session_token" not in config
        if has_keys_without_token and "session_token" in ambient:
            provider = _without_token(config)

    merged = ambient | client_options | config
    endpoint = _checked_endpoint(url, merged)
    if str(endpoint).startswith("http://") and "allow_http" not in merged:
        config["allow_http"] = True
    if cloud == "aws" and "endpoint" in config:
        config["aws_endpoint_url_s3"] = endpoint  # Otherwise the environment variable of that name would win.
    secrets = _secrets_in(ambient) | _secrets_in(config)
    return BucketSettings(config, client_options, retry_config, provider, frozenset(merged), secrets)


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
        else:
            spelling = _SPELLINGS[cloud].get(short, short)
            if spelling:
                result[spelling] = value
    return result


def _google_token(token: object) -> Options:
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


def _azure_connection(text: str | None) -> Options:
    """Translates a connection string, which has the form "Name=value;Name=value"."""
    fields = (field.partition("=") for field in (text or "").split(";"))
    named = {name.strip().lower(): value for name, _, value in fields}
    config = {ours: named[theirs] for theirs, ours in _CONNECTION_STRING.items() if theirs in named}
    if "endpointsuffix" in named and "accountname" in named:
        config.setdefault("endpoint", f"https://{named['accountname']}.blob.{named['endpointsuffix']}")
    return config


def _with_aws_profile(given: Options, ambient: Options, root: str) -> Options:
    """Adds the keys that `aws configure` stored, which obstore doesn't look for."""
    config = {name: value for name, value in given.items() if name != "profile"}
    merged = ambient | given
    # A profile that is named in the options wins over credentials in the environment.
    sources = config if "profile" in given else merged
    has_credentials = any(name in sources for name in _AWS_CREDENTIALS)
    if has_credentials or _is_true(merged.get("skip_signature")):
        return config
    name = merged.get("profile", "default")
    profile = _read_aws_profile(name, ambient)
    if "access_key_id" in profile:
        wanted = ["access_key_id", "secret_access_key", "session_token"]
        # The environment's region and endpoint win over the profile's.
        wanted += [key for key in ("region", "endpoint") if key not in ambient and f"default_{key}" not in ambient]
        return {key: profile[key] for key in wanted if key in profile} | config
    if "profile" in merged:
        raise StorageError(
            f"The AWS profile {name!r} holds no keys for {root}. For single sign-on or an assumed role, pass "
            "storage_options={'credential_provider': obstore.auth.boto3.Boto3CredentialProvider()}."
        )
    if _is_true(ambient.get("ec2_metadata_disabled")):  # obstore would ask the metadata service regardless.
        raise StorageError(
            f"There are no credentials for {root}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass "
            "storage_options; {'anon': True} reads a public bucket."
        )
    return config


def _read_aws_profile(name: str, ambient: Options) -> Options:
    """Reads a profile from AWS's two settings files, which title its section differently."""
    title = name if name == "default" else f"profile {name}"
    settings = _section(ambient.get("config_file", "~/.aws/config"), title)
    credentials = _section(ambient.get("shared_credentials_file", "~/.aws/credentials"), name)
    return settings | credentials


def _section(path: str, name: str) -> Options:
    """Reads one section of an AWS settings file. A missing file or section gives no options."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(os.path.expanduser(path))
        return _respelled("aws", parser[name]) if name in parser else {}
    except (configparser.Error, UnicodeError):
        pass  # Its message quotes the line, which may be a key, so it mustn't become the context of ours.
    raise StorageError(f"{path} is not a valid AWS settings file. Repair it, or pass keys in storage_options.")


def _without_token(config: Options) -> Callable[[], Options]:
    """Keeps obstore from pairing these keys with the environment's session token, which belongs to others."""
    keys = {name: config.get(name) for name in ("access_key_id", "secret_access_key")}
    return lambda: {**keys, "token": None, "expires_at": None}


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")
