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
# fsspec's spellings and obstore's synonyms. None marks what has no bearing here.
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
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_key",
    "usedevelopmentstorage": "use_emulator",
}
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
    config: Options
    client_options: Options
    retry_config: Options
    credential_provider: Callable[[], Any] | None
    chosen: frozenset[str]  # the names that the user set anywhere, which our defaults must leave alone
    secrets: frozenset[str]


def resolve(url: BucketUrl, options: Mapping[str, Any], environment: Environment) -> BucketSettings:
    """`options` win over the URL, and both over the environment, which obstore also reads by itself."""
    cloud = url.cloud
    given: Options = url.options | _respelled(cloud, options)
    variables = {name: value for name, value in environment.items() if name.startswith(f"{cloud.upper()}_")}
    ambient = _respelled(cloud, dict(sorted(variables.items())))
    client_options, retry_config = dict(given.pop("client_options", {})), dict(given.pop("retry_config", {}))
    provider = given.pop("credential_provider", None)

    if cloud == "google":
        config = _google_token(given.pop("token", None)) | given
    elif cloud == "azure":
        inherited = None if "account_name" in given else ambient.get("connection_string")
        config = _azure_connection(given.pop("connection_string", inherited)) | given
    else:
        config = given if provider else _with_aws_profile(given, ambient, url.root)
        if "access_key_id" in config and "session_token" not in config and "session_token" in ambient:
            provider = provider or _without_token(config)

    merged = ambient | client_options | config
    endpoint = merged.get("base_url" if cloud == "google" else "endpoint")
    if endpoint and not _ENDPOINT.fullmatch(str(endpoint)):
        raise ValueError(f"the endpoint for {url.root} must look like 'https://host:port', with no password or '?'")
    if str(endpoint).startswith("http://") and "allow_http" not in merged:
        config["allow_http"] = True
    if cloud == "aws" and "endpoint" in config:
        config["aws_endpoint_url_s3"] = endpoint  # or the variable of that name would win
    secrets = {str(value) for source in (ambient, config) for name, value in source.items() if _SECRET.search(name)}
    return BucketSettings(config, client_options, retry_config, provider, frozenset(merged), frozenset(secrets))


def _respelled(cloud: Cloud, options: Mapping[str, Any]) -> Options:
    result: Options = {}
    for name, value in options.items():
        short = _PREFIX.sub("", str(name).lower())
        if value is None or value == "":
            continue
        if short in ("client_kwargs", "config"):
            result |= _respelled(cloud, value)
        elif short == "verify" and isinstance(value, bool):
            result["allow_invalid_certificates"] = not value
        elif spelling := _SPELLINGS[cloud].get(short, short):
            result[spelling] = value
    return result


def _google_token(token: Any) -> Options:
    """What gcsfs means by `token`."""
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
    return {"application_credentials": path} if is_file else {"bearer_token": token}


def _azure_connection(text: str | None) -> Options:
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
    sources = config if "profile" in given else merged
    if _is_true(merged.get("skip_signature")) or any(name in sources for name in _AWS_CREDENTIALS):
        return config
    name = merged.get("profile", "default")
    profile = _section(ambient.get("config_file", "~/.aws/config"), name if name == "default" else f"profile {name}")
    profile |= _section(ambient.get("shared_credentials_file", "~/.aws/credentials"), name)
    if "access_key_id" in profile:
        keys = {key: profile[key] for key in ("access_key_id", "secret_access_key", "session_token") if key in profile}
        unset = (key for key in ("region", "endpoint") if key not in ambient and f"default_{key}" not in ambient)
        return keys | {key: profile[key] for key in unset if key in profile} | config
    if "profile" in merged:
        raise StorageError(
            f"The AWS profile {name!r} holds no keys for {root}. For single sign-on or an assumed role, pass "
            "storage_options={'credential_provider': obstore.auth.boto3.Boto3CredentialProvider()}."
        )
    if _is_true(ambient.get("ec2_metadata_disabled")):  # obstore would ask the metadata service regardless
        raise StorageError(
            f"There are no credentials for {root}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass "
            "storage_options; {'anon': True} reads a public bucket."
        )
    return config


def _section(path: str, name: str) -> Options:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(os.path.expanduser(path))
        return _respelled("aws", parser[name]) if name in parser else {}
    except (configparser.Error, UnicodeError):
        pass  # its message quotes the line, which may be a key
    raise StorageError(f"{path} is not a valid AWS settings file. Repair it, or pass keys in storage_options.")


def _without_token(config: Options) -> Callable[[], Options]:
    """Keeps obstore from pairing these keys with the environment's session token, which belongs to others."""
    keys = {name: config.get(name) for name in ("access_key_id", "secret_access_key")}
    return lambda: {**keys, "token": None, "expires_at": None}


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")
