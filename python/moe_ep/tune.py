"""`python -m moe_ep.tune`, which is `moe-ep tune`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from moe_ep import cli

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Tunes a layer and fills the knob cache. Returns 0, or 2 if it could not run."""
    return cli.main(["tune", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    sys.exit(main())
