"""Finds the account and credentials for Azure Blob Storage, through azure-identity where that is installed."""

import os
from datetime import UTC, datetime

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

_SCOPE = "https://storage.azure.com/.default"
# The fields of a connection string, and obstore's names for them.
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_key",
    "usedevelopmentstorage": "use_emulator",
}
# These choose a way to sign that obstore has by itself.
_OBSTORES_OWN = {
    "account_key", "master_key", "sas_key", "token", "bearer_token", "credential_type", "msi_endpoint",
    "identity_endpoint", "msi_resource_id", "object_id", "fabric_session_token",
}  # fmt: skip
_SWITCHES = ("skip_signature", "use_emulator", "use_azure_cli")
_APPLICATION = {"client_id", "client_secret", "federated_token_file"}


def find_access(url: BucketUrl, given: Options, ambient: Options, has_provider: bool) -> Access:
    """Completes the options that the user has `given`. `ambient` is what the environment says."""
    config = {name: value for name, value in given.items() if name != "connection_string"}
    inherited = None if "account_name" in given else ambient.get("connection_string")
    config = _translate_connection_string(given.get("connection_string", inherited)) | config

    # The command line's names for the account and its key aren't obstore's.
    account = os.environ.get("AZURE_STORAGE_ACCOUNT")
    key = os.environ.get("AZURE_STORAGE_KEY")
    if account and "account_name" not in ambient:
        config.setdefault("account_name", account)
    merged = ambient | config
    # azure-identity reads an application's identity only from variables without "STORAGE" in their names.
    names_application = not _APPLICATION.isdisjoint(config) or "AZURE_STORAGE_CLIENT_ID" in os.environ
    is_switched = any(is_true(merged.get(name)) for name in _SWITCHES)
    if has_provider or names_application or is_switched or not _OBSTORES_OWN.isdisjoint(merged):
        return Access(config)
    is_for_this_account = not account or account == merged["account_name"]
    if key and is_for_this_account and ambient.get("auth_mode") != "login":
        return Access(config | {"account_key": key})
    if is_installed("azure.identity"):
        return Access(config, _sign_in)
    return Access(config, advice=f"To sign in as `az login` did {how_to_install('azure-identity', 'azure')}")


def _translate_connection_string(text: str | None) -> Options:
    """Translates a connection string, which has the form "Name=value;Name=value"."""
    fields = (field.partition("=") for field in (text or "").split(";"))
    named = {name.strip().lower(): value for name, _, value in fields}
    config = {ours: named[theirs] for theirs, ours in _CONNECTION_STRING.items() if theirs in named}
    if "endpointsuffix" in named and "accountname" in named:
        config.setdefault("endpoint", f"https://{named['accountname']}.blob.{named['endpointsuffix']}")
    return config


def _sign_in() -> Provider:
    from azure.core.exceptions import ClientAuthenticationError
    from azure.identity import DefaultAzureCredential

    credential = DefaultAzureCredential()

    def provide() -> Options:
        try:
            token = credential.get_token(_SCOPE)
        except ClientAuthenticationError:  # The library has logged what each of its ways said.
            raise CredentialsError(
                "azure-identity could not sign in. Run `az login`, set AZURE_STORAGE_KEY, or pass storage_options; "
                "{'anon': True} reads a public container"
            ) from None
        return {"token": token.token, "expires_at": datetime.fromtimestamp(token.expires_on, UTC)}

    return provide
