"""Reads the files that the package stores, and replaces them in one step."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moe_ep.errors import MoEEpConfigError


@contextmanager
def reading(path: Path, version: int, kind: str, remedy: str) -> Iterator[dict[str, Any]]:
    """Gives a JSON file's object, less its version. An error in this context blames the file."""
    try:
        record = json.loads(path.read_bytes())
        if (found := record.pop("version")) != version:
            raise ValueError(f"its version is {found}, and this release reads {version}")
        yield record
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MoEEpConfigError(
            f"{path} is not {kind} ({type(error).__name__}: {error}). {remedy}"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a new file to write. That takes the place of `path` in one step, unless this raises."""
    path = Path(os.path.realpath(path))
    new = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield new
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Readers, and a crash, find either the earlier file or the whole new one."""
    with replacing(path) as new, new.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
