"""Points warnings at the user's code, however deep in the package they arise."""

from __future__ import annotations

import inspect
import warnings


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the nearest frame outside the package."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "moe_ep":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
