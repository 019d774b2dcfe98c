"""Writes the commands' files, so that neither an input nor an earlier result is lost."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from moe_ep.core.files import replacing
from moe_ep.core.knob_cache import cache_path
from moe_ep.errors import MoEEpConfigError


def check_outputs(outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None]) -> None:
    """Refuses, before the work, an output that cannot be written or that is another named file.

    The keys are for the message. An input that is a folder stands for the files in it.
    """
    taken = [
        (name, file)
        for name, path in {**inputs, "the knob cache": cache_path()}.items()
        if path is not None
        for file in (path.iterdir() if os.path.isdir(path) else [path])
    ]
    for option, path in outputs.items():
        if path is None:
            continue
        if str(path) == "-":
            raise MoEEpConfigError(
                f"{option} is -, but it cannot write to standard output. Name a file."
            )
        folder = _real(path).parent
        if not folder.is_dir() or (path.exists() and not path.is_file()):
            raise MoEEpConfigError(f"{option} is {path}. Name a file in a folder that exists.")
        if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise MoEEpConfigError(f"{option} is {path}, which is read-only. Name another file.")
        for name, other in taken:
            if _are_same(path, other):
                raise MoEEpConfigError(f"{option} and {name} are both {path}. Name two files.")
        taken.append((option, path))


class Draft:
    """The output of a run that may yet fail.

    Attributes:
        path: Where the run writes. That is `target`, unless it holds something already.
    """

    def __init__(self, target: Path) -> None:
        self.target = self.path = target
        if target.exists() and target.stat().st_size:
            real = _real(target)
            names = (real.with_name(f"{real.name}.unfinished-{number}") for number in count(1))
            self.path = next(name for name in names if not os.path.lexists(name))

    def accept(self) -> None:
        """The run has passed, so its file replaces the earlier one."""
        if self.path != self.target:
            with replacing(self.target) as new:
                self.path.replace(new)
            self.path = self.target


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _are_same(one: Path, other: Path) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return one.samefile(other)
    return _real(one) == _real(other)
