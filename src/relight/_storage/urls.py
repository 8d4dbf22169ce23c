"""Tells a URL from a path, and takes its secrets out. No message here repeats one, for it may hold a secret."""

import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

Cloud = Literal["aws", "google", "azure"]  # also what each one's environment variables start with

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
_SCHEME = re.compile(r"([a-z][a-z0-9+.:-]+):/(/?)", re.IGNORECASE)
_MANGLED = re.compile(rf"(?:^|/)({'|'.join(_CLOUDS)}):(?:/|$)", re.IGNORECASE)
_KEYS = re.compile(r"([^/:]*):([^@]*(?:@[^/@]*)*)@")  # a secret key may hold "/" and "@"
_BUCKET = re.compile(r"([\w.$-]+)(?:@(\w+)\.(?:blob|dfs)\.core\.windows\.net)?", re.ASCII)


@dataclass(frozen=True)
class BucketUrl:
    cloud: Cloud
    root: str  # such as "s3://bucket"
    bucket: str
    key: str
    options: dict[str, str] = field(repr=False)  # what the URL itself says about the account


def parse(text: str) -> BucketUrl | str:
    """The place in a bucket, or the local path."""
    found = _SCHEME.match(text)
    if found and found[1].lower() == "file":
        return _local_path(text[len("file:") :])
    if found and found[2]:
        return _bucket_url(found[1].lower(), text[found.end() :])
    if found := found or _MANGLED.search(text):
        raise ValueError(
            f"the path holds '{found[1]}:/', which is what pathlib and os.path make of '{found[1]}://'. "
            "Pass a URL as a plain str."
        )
    return text


def _local_path(rest: str) -> str:
    path = re.sub(r"^//(localhost)?(?=/)", "", rest)
    if path == rest and rest.startswith("//"):
        raise ValueError("a file URL needs an absolute path on this host, as in 'file:///runs/gpt'")
    return unquote(path)


def _bucket_url(scheme: str, rest: str) -> BucketUrl:
    cloud = _CLOUDS.get(scheme)
    if cloud is None:
        raise ValueError(f"'{scheme}://' is not supported: use a local path, or s3://, gs:// or az://")
    options = {}
    if keys := _KEYS.match(rest):
        if cloud != "aws":
            raise ValueError(f"a {scheme}:// URL can't hold a password: pass credentials in storage_options")
        options = {"access_key_id": unquote(keys[1]), "secret_access_key": unquote(keys[2])}
        rest = rest[keys.end() :]
    rest, _, query = rest.partition("?")
    if query:
        if cloud != "azure":
            raise ValueError(f"a {scheme}:// URL can't have a '?' part: pass settings in storage_options")
        options["sas_key"] = query
    authority, *segments = rest.split("/")
    names = _BUCKET.fullmatch(authority)
    if not names or (names[2] and cloud != "azure"):
        raise ValueError(f"the URL doesn't start with a bucket's name, as in '{scheme}://bucket/runs/gpt'")
    if names[2]:
        options["account_name"] = names[2]
    key = "/".join(segment for segment in segments if segment not in ("", "."))
    if ".." in segments or re.search(r"[\x00-\x1f\x7f]", key):
        raise ValueError("a path in a bucket can't hold '..' or a control character")
    return BucketUrl(cloud, f"{scheme}://{authority}", names[1], key, options)
