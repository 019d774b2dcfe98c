"""A checkpoint's config and its tensors' headers, read without a download of any weights."""

from __future__ import annotations

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from moe_ep.checkpoint.files import Checkpoint


class _Header(NamedTuple):
    dtype: str
    shape: list[int]

    def get_dtype(self) -> str:
        return self.dtype

    def get_shape(self) -> list[int]:
        return self.shape


class Outline(Checkpoint):
    """A folder, a hub id, or a config by itself. Its tensors have only a dtype and a shape."""

    def __init__(self, model: str) -> None:
        path = Path(model).expanduser()
        self._is_bare = path.is_file() and path.name != "config.json"
        if self._is_bare:
            self.name = model  # An error in reading quotes it.
            self.config = self._read_json(path)
        else:
            super().__init__(path.parent if path.is_file() else model)

    @cached_property
    def has_headers(self) -> bool:
        """False for a config without all its weights, and for the hub while offline."""
        if self._is_bare or self._folder is None:
            return bool(self._on_hub)
        if not self._names_weights(self._folder):
            return False
        return all((self._folder / file).is_file() for file in set(self.tensor_files.values()))

    @cached_property
    def tensor_files(self) -> dict[str, str]:
        """The file of every tensor."""
        return dict.fromkeys(self._on_hub, "") if self._on_hub else super().tensor_files

    def tensor(self, name: str) -> Any:
        """Its header."""
        if not self._on_hub:
            return super().tensor(name)
        if name not in self._on_hub:
            raise self.error(f"tensor {name} is missing. Give a whole checkpoint.")
        return self._on_hub[name]

    def optional_json(self, file: str) -> dict[str, Any]:
        """A config by itself has no other files."""
        return {} if self._is_bare else super().optional_json(file)

    def bytes_of(self, name: str) -> int:
        """What a tensor takes on disk. Every dtype's name but BOOL begins with its bits."""
        tensor = self.tensor(name)
        bits = re.search(r"\d+", tensor.get_dtype())
        return int(math.prod(tensor.get_shape()) * int(bits[0] if bits else 8) // 8)

    @cached_property
    def _on_hub(self) -> dict[str, _Header]:
        if self._is_bare or self._folder is not None:
            return {}
        import huggingface_hub
        from huggingface_hub import constants
        from huggingface_hub.errors import NotASafetensorsRepoError

        if constants.HF_HUB_OFFLINE:
            return {}
        try:
            found = huggingface_hub.get_safetensors_metadata(self.name, revision=self._revision)
        except NotASafetensorsRepoError:
            return {}
        except Exception as error:  # The client passes on its HTTP library's errors too.
            raise self.error(
                f"its tensors' headers could not be fetched from the hub ({error}). Check the "
                "connection, or set HF_HUB_OFFLINE=1 to go by its config alone."
            ) from error
        return {
            name: _Header(tensor.dtype, tensor.shape)
            for file in found.files_metadata.values()
            for name, tensor in file.tensors.items()
        }
