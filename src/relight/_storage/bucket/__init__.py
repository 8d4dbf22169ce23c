"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

from collections.abc import Mapping
from typing import Any

from relight._storage.bucket.client import Client
from relight._storage.bucket.folder import BucketFolder
from relight._storage.bucket.settings import resolve
from relight._storage.urls import BucketUrl


def open_folder(url: BucketUrl, options: Mapping[str, Any]) -> BucketFolder:
    """Returns the folder that a URL names. This checks the options, and sends no request."""
    settings = resolve(url, options)
    return BucketFolder(Client(url, settings), url.key)
