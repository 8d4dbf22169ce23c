"""Tells a URL from a path, and takes its secrets out. No message here quotes a URL, which may hold a secret."""

import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

Cloud = Literal["aws", "google", "azure"]  # Each is also how that cloud's environment variables start.

_CLOUDS: dict[str, Cloud] = {
    "s3": "aws",
    "s3a": "aws",
    "gs": "google",
    "gcs": "google",
    "az": "azure",
    "azure": "azure",
    "abfs": "azure",
    "abfss": "azure",
}
_SCHEME = re.compile(r"(?P<scheme>[a-z][a-z0-9+.:-]+):/(?P<second_slash>/?)", re.IGNORECASE)
# A URL that was joined onto a path, or made absolute, as in "/home/me/s3:/bucket".
_MANGLED = re.compile(rf"(?:^|/)(?P<scheme>{'|'.join(_CLOUDS)}):(?:/|$)", re.IGNORECASE)
_KEYS = re.compile(r"(?P<id>[^/:]*):(?P<secret>[^@]*(?:@[^/@]*)*)@")  # A secret key may hold "/" and "@".
_AUTHORITY = re.compile(r"(?P<bucket>[\w.$-]+)(?:@(?P<account>\w+)\.(?:blob|dfs)\.core\.windows\.net)?", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class BucketUrl:
    """A place in an object store. Only `options` may hold a secret."""

    cloud: Cloud
    root: str  # The URL of the bucket itself, such as "s3://bucket".
    bucket: str
    key: str  # The path inside the bucket, with no slash at either end.
    options: dict[str, str] = field(repr=False)  # What the URL says about the account and its credentials.


def parse(text: str) -> BucketUrl | str:
    """Returns the place in a bucket that `text` names, or else the local path."""
    url = _SCHEME.match(text)
    if url and url["scheme"].lower() == "file":
        return _local_path(text[len("file:") :])
    if url and url["second_slash"]:
        return _bucket_url(url["scheme"].lower(), text[url.end() :])
    mangled = url or _MANGLED.search(text)
    if mangled:
        scheme = mangled["scheme"]
        raise ValueError(
            f"the path holds '{scheme}:/', which is what pathlib and os.path make of '{scheme}://'. "
            "Pass a URL as a plain str."
        )
    return text


def _local_path(rest: str) -> str:
    """Returns the path of a file URL, given what follows "file:"."""
    path = re.sub(r"^//(localhost)?(?=/)", "", rest)
    names_another_host = path == rest and rest.startswith("//")
    if names_another_host:
        raise ValueError("a file URL needs an absolute path on this host, as in 'file:///runs/gpt'")
    return unquote(path)


def _bucket_url(scheme: str, rest: str) -> BucketUrl:
    """Takes a URL apart, given its scheme and what follows "://"."""
    cloud = _CLOUDS.get(scheme)
    if cloud is None:
        raise ValueError(f"'{scheme}://' is not supported: use a local path, or s3://, gs:// or az://")
    place, options = _split_off_credentials(scheme, rest)
    authority, *segments = place.split("/")
    names = _AUTHORITY.fullmatch(authority)
    if not names or (names["account"] and cloud != "azure"):
        raise ValueError(f"the URL doesn't start with a bucket's name, as in '{scheme}://bucket/runs/gpt'")
    if names["account"]:
        options["account_name"] = names["account"]
    key = "/".join(segment for segment in segments if segment not in ("", "."))
    if ".." in segments or _CONTROL_CHARACTER.search(key):
        raise ValueError("a path in a bucket can't hold '..' or a control character")
    return BucketUrl(cloud, f"{scheme}://{authority}", names["bucket"], key, options)


def _split_off_credentials(scheme: str, rest: str) -> tuple[str, dict[str, str]]:
    """Returns `rest` without S3's "id:secret@" or Azure's "?token", and those as obstore's options."""
    cloud = _CLOUDS[scheme]
    options = {}
    keys = _KEYS.match(rest)
    if keys:
        if cloud != "aws":
            raise ValueError(f"a {scheme}:// URL can't hold a password: pass credentials in storage_options")
        options["access_key_id"] = unquote(keys["id"])
        options["secret_access_key"] = unquote(keys["secret"])
        rest = rest[keys.end() :]
    place, _, query = rest.partition("?")
    if query:
        if cloud != "azure":
            raise ValueError(f"a {scheme}:// URL can't have a '?' part: pass settings in storage_options")
        options["sas_key"] = query
    return place, options
