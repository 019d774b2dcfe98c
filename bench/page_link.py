"""The performance page's section on what `link_bench` measured."""

from __future__ import annotations

from pathlib import Path

from moe_ep.console.terminal import Table, markdown
from moe_ep.core.files import reading

_VERSION = 1
_INTRODUCTION = """\
## Across a link

This is a stand-in for NVLink, which has not been measured. In `link_bench`, eight ranks of two SMs
share one GPU, and their rows and results cross PCIe. Products and link then stand in about the
ratio of an H100 to NVLink. But flags pay no link, and pulls and results use opposite directions,
except with masks.

A figure is the time with the link over that with bf16 returns in the GPU's memory. A shape is
hidden x intermediate x experts x top-k, and tokens are each rank's.
"""


def _table(path: Path) -> str:
    with reading(path, _VERSION, "a result of link_bench", "Write it again.") as record:
        rows: dict[tuple[str, str], list[str]] = {}
        controls: dict[tuple[str, str, int], float] = {}
        for cell in record["cells"]:
            label, shape = cell["format"], cell["shape"]
            control = controls.setdefault((label, shape, cell["tokens"]), cell["control_us"])
            if cell.get("returns") == "fp8":
                label += ", FP8 returns"
            if cell.get("masks"):
                label += ", masks"
            rows.setdefault((label, shape), []).append(f"{cell['link_us'] / control:.2f}")
        counts = dict.fromkeys(f"{cell['tokens']} tokens" for cell in record["cells"])
        title = f"{record['card']} at {record['commit']}"
    lines = [[*labels, *figures] for labels, figures in rows.items()]
    return markdown(Table(title, ["Format", "Shape", *counts], lines, labels=2))


def link_section(files: list[Path]) -> list[str]:
    """Empty without files."""
    return [_INTRODUCTION, *map(_table, files)] if files else []
