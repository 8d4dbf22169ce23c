"""Finds S3's credentials, region and endpoint as AWS's command line does.

That is botocore's job. Without it, only a profile of plain keys is understood, and any other is refused.
"""

import configparser
import os
import re
from collections.abc import Callable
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

_NEEDS_BOTOCORE = how_to_install("botocore", "aws")
_KEYS = {"access_key_id", "secret_access_key"}
# These options tell obstore to fetch credentials by itself.
_FETCHED_BY_OBSTORE = {
    "web_identity_token_file",
    "container_credentials_relative_uri",
    "container_credentials_full_uri",
    "metadata_endpoint",
}
# With one of these, a profile's identity isn't that of any keys in it.
_OTHER_IDENTITY = {"role_arn", "sso_session", "sso_start_url"}
_OTHER_SOURCE = {"credential_process", "login_session"}
# obstore makes such an endpoint from the region, so it needn't be told.
_USUAL_ENDPOINT = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")


def find_access(url: BucketUrl, given: Options, ambient: Options, has_provider: bool) -> Access:
    """Completes the options that the user has `given` from the profile. `ambient` is what the environment says."""
    config = {name: value for name, value in given.items() if name != "profile"}
    merged = ambient | given
    # A profile that is named in the options wins over keys in the environment.
    has_keys = not _KEYS.isdisjoint(config if "profile" in given else merged)
    left_to_obstore = not _FETCHED_BY_OBSTORE.isdisjoint(config) or "metadata_endpoint" in ambient
    is_settled = has_provider or has_keys or left_to_obstore or is_true(merged.get("skip_signature"))

    needs_no_profile = is_settled and "endpoint" in merged and "region" in merged
    if not needs_no_profile:
        reader = _Botocore if is_installed("botocore") else _PlainProfile
        profile = reader(url, given, ambient)
        place = profile.place()
        if "region" in merged or "default_region" in merged:
            place.pop("region", None)
        config = place | config
        if not is_settled:
            return profile.access(config)

    has_keys_without_token = "access_key_id" in config and "session_token" not in config
    if has_keys_without_token and "session_token" in ambient:
        # Otherwise obstore would pair these keys with the environment's session token, which belongs to others.
        keys = {name: config.get(name) for name in _KEYS}
        return Access(config, lambda: lambda: keys)
    return Access(config)


class _Botocore:
    """The profile as botocore reads it. No credentials are fetched before the first request."""

    def __init__(self, url: BucketUrl, given: Options, ambient: Options) -> None:
        self._bucket = url.bucket
        self._name = given.get("profile")
        merged = ambient | given
        self._region = merged.get("region")
        self._has_endpoint = "endpoint" in merged

    def place(self) -> Options:
        """Returns the settings that say where the bucket is and how to talk to it."""
        from botocore.exceptions import BotoCoreError, ProfileNotFound

        try:
            return self._read_place()
        except ProfileNotFound:
            return {}  # That matters only if the credentials are to come from it, and is reported then.
        except BotoCoreError as error:
            problem = str(error)
        raise StorageError(f"Could not read the AWS settings: {problem}. Repair them.")

    def access(self, config: Options) -> Access:
        return Access(config, self._sign_in)

    def _session(self) -> Any:
        import botocore.session

        session = botocore.session.Session(profile=self._name)
        if self._region:  # botocore reads only AWS_DEFAULT_REGION, and the command line reads AWS_REGION too.
            session.set_config_variable("region", self._region)
        return session

    def _read_place(self) -> Options:
        session = self._session()
        place = {name: session.get_config_variable(name) for name in ("region", "ca_bundle")}
        if not self._has_endpoint:
            from botocore import UNSIGNED
            from botocore.config import Config

            # Only a client knows all the rules for endpoints. An unsigned one looks for no credentials.
            unsigned = Config(signature_version=UNSIGNED, defaults_mode="legacy")
            endpoint = session.create_client("s3", config=unsigned).meta.endpoint_url
            if not _USUAL_ENDPOINT.fullmatch(endpoint):
                place["endpoint"] = endpoint
                if (session.get_config_variable("s3") or {}).get("addressing_style") == "virtual":
                    place["endpoint"] = endpoint.replace("://", f"://{self._bucket}.", 1)
                    place["virtual_hosted_style_request"] = True
        return {name: value for name, value in place.items() if value}

    def _sign_in(self) -> Provider:
        from botocore.utils import JSONFileCache

        session = self._session()
        if "mfa_serial" in session.get_scoped_config():
            # A job can't be asked for a code, so it goes on with the session that the command line has opened.
            assume_role = session.get_component("credential_provider").get_provider("assume-role")
            assume_role.cache = JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))
        credentials = session.get_credentials()
        if credentials is None:
            raise CredentialsError(
                "there are no credentials. Sign in with AWS's command line, set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or pass storage_options; {'anon': True} reads a public bucket"
            )

        def provide() -> Options:
            frozen = credentials.get_frozen_credentials()  # This renews them when their end is near.
            return {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key, "token": frozen.token}

        return provide


class _PlainProfile:
    """What can be done with a profile when botocore isn't installed."""

    def __init__(self, url: BucketUrl, given: Options, ambient: Options) -> None:
        self._root = url.root
        self._ambient = ambient
        self._merged = ambient | given
        self._named_in_options = "profile" in given
        self._name: str = self._merged.get("profile") or ambient.get("default_profile", "default")
        self._settings = self._read()

    def place(self) -> Options:
        place = {name: self._settings.get(name) for name in ("region", "ca_bundle")}
        if "endpoint" not in self._merged:
            if "services" in self._settings:
                raise self._refusal("takes its endpoints from a 'services' section")
            place["endpoint"] = self._settings.get("endpoint_url")
        return {name: value for name, value in place.items() if value}

    def access(self, config: Options) -> Access:
        has_keys = "aws_access_key_id" in self._settings
        if not _OTHER_IDENTITY.isdisjoint(self._settings):
            raise self._refusal("uses a role or single sign-on")
        if "web_identity_token_file" in self._ambient and not self._named_in_options:
            return Access(config)
        if has_keys:
            return Access(config, self._sign_in)
        if not _OTHER_SOURCE.isdisjoint(self._settings):
            raise self._refusal("gets its keys from another program")
        if not self._settings and self._name != "default":
            raise StorageError(f"There is no AWS profile {self._name!r} for {self._root}. Check its name.")
        is_in_container = not _FETCHED_BY_OBSTORE.isdisjoint(self._ambient)
        # obstore would ask the metadata service regardless.
        if is_true(self._ambient.get("ec2_metadata_disabled")) and not self._has_container_role():
            if is_in_container:
                raise StorageError(f"This container's way to credentials for {self._root} {_NEEDS_BOTOCORE}")
            raise StorageError(
                f"There are no credentials for {self._root}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "pass storage_options; {'anon': True} reads a public bucket."
            )
        return Access(config, advice=f"The machine's own identity was used. Any other kind {_NEEDS_BOTOCORE}")

    def _has_container_role(self) -> bool:
        """Whether the environment names a container's role in one of the two ways that obstore knows."""
        on_kubernetes = {"container_credentials_full_uri", "container_authorization_token_file"} <= set(self._ambient)
        return on_kubernetes or "container_credentials_relative_uri" in self._ambient

    def _sign_in(self) -> Callable[[], Options]:
        settings = self._read()  # Tools that renew short-lived keys write them to the file.
        keys = {name: settings.get(f"aws_{name}") for name in _KEYS}
        return lambda: keys | {"token": settings.get("aws_session_token")}

    def _refusal(self, reason: str) -> StorageError:
        return StorageError(f"The AWS profile {self._name!r} for {self._root} {reason}, which {_NEEDS_BOTOCORE}")

    def _read(self) -> Options:
        """Reads the profile from AWS's two settings files, which title its section differently."""
        title = self._name if self._name == "default" else f"profile {self._name}"
        settings = _section(self._ambient.get("config_file", "~/.aws/config"), title)
        credentials = _section(self._ambient.get("shared_credentials_file", "~/.aws/credentials"), self._name)
        return settings | credentials


def _section(path: str, name: str) -> Options:
    """Reads one section of an AWS settings file. A missing file or section gives no options."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(os.path.expanduser(path))
        return dict(parser[name]) if name in parser else {}
    except (configparser.Error, UnicodeError):
        pass  # Its message quotes the line, which may be a key, so it mustn't become the context of ours.
    raise StorageError(f"{path} is not a valid AWS settings file. Repair it, or pass keys in storage_options.")
