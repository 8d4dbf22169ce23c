"""Adapts Trainer's uploads to the Hub, which take whole folders, to what relight keeps in those."""

from collections.abc import Callable
from typing import Any

from relight._native import schema
from relight._storage import PENDING

# The lock and its like are about one folder. In a clone of the repository, they would speak of a writer that it lacks.
_NOT_FOR_THE_HUB = (".relight-*", f"*{PENDING}*")
_LAST_CHECKPOINT = "last-checkpoint"


def adapted(upload_folder: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a stand-in for the `upload_folder` of huggingface_hub."""

    def upload(**arguments: Any) -> Any:
        arguments["ignore_patterns"] = [*arguments.get("ignore_patterns", ()), *_NOT_FOR_THE_HUB]
        if arguments.get("path_in_repo") == _LAST_CHECKPOINT:
            # Trainer counts on each upload writing over the one before, but our files have new names in each save.
            # The Hub deletes the old ones in the commit that adds the new.
            arguments.setdefault("delete_patterns", list(schema.ATTEMPT_FILE_GLOBS))
        return upload_folder(**arguments)

    return upload


def adapted_client(get_client: Callable[[], Any]) -> Callable[[], Any]:
    """Returns a stand-in for the `hf_api` of transformers, through which later versions of Trainer upload."""
    return lambda: _Client(get_client())


class _Client:
    """An `HfApi` whose uploads of folders are adapted."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.upload_folder = adapted(original.upload_folder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
