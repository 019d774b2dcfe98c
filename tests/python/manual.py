"""The examples of the manual, and a way to run them as a user would."""

import re
import sys
from pathlib import Path

from test_processes import run_to_end

ROOT = Path(__file__).parents[2]


def examples(page, heading):
    """The Python blocks under one second-level heading."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def run_two_ranks_on_the_cpu(*script):
    """Under torchrun. Each rank prints "rank N passed"."""
    torchrun = (
        "-m torch.distributed.run --nnodes=1 --nproc-per-node=2 --rdzv-backend=c10d "
        "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    run_to_end(
        [([sys.executable, *torchrun.split(), *script], {"CUDA_VISIBLE_DEVICES": ""})],
        2,
        timeout_s=300,
    )
