"""Times vLLM with its own experts and with ours, on the same model and with the same settings.

A MODEL is a checkpoint, or one of these shapes with random weights: qwen3, qwen3_fp8, gptoss.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.program import Program

SHAPES = ("qwen3", "qwen3_fp8", "gptoss")
STOCK, OURS = "stock", "moe_ep"


def run_engine(model: str, side: str, tables_of: str, arguments: list[str]) -> dict[str, Any]:
    """In a process of its own, since only its end gives all of the GPU's memory back."""
    environment = {
        "MOE_EP_VLLM": str(int(side == OURS)),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that a step's end is timed where it happens.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bench.engine_run", folder, model, tables_of, *arguments]
        if subprocess.run(command, env=os.environ | environment, stdout=sys.stderr).returncode:
            raise ValueError(f"vLLM failed on {model} with the experts of {side}; see its log.")
        found = json.loads(Path(folder, "result.json").read_text())
    return {"model": model, "side": side, **found}


def report(rows: list[dict[str, Any]]) -> str:
    lines = []
    for stock, ours in zip(rows[::2], rows[1::2], strict=True):
        lines.append(f"{stock['model']}: {stock['experts']} against {ours['experts']}")
        for case, theirs in stock["ms"].items():
            mine = ours["ms"][case]
            lines.append(f"  {case:<14} {theirs:8.2f} ms {mine:8.2f} ms {theirs / mine:6.2f}x")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    program = Program("engine", __doc__, measures=True)
    program.add_argument("models", nargs="*", default=SHAPES, metavar="MODEL")
    program.add_argument(
        "--tables-of",
        default="",
        metavar="CARD",
        help="give stock vLLM its tuned tiles for another card, such as NVIDIA_H200",
    )
    program.add_argument("--vllm", default="", metavar="'ARGUMENTS'", help="vLLM's, for both")
    program.add_argument("--stock", default="", metavar="'ARGUMENTS'", help="more, for stock alone")
    program.add_argument("--ours", default="", metavar="'ARGUMENTS'", help="more, for ours alone")
    with program.running(argv) as args:
        if args.device.type != "cuda":
            raise ValueError("this benchmark needs a GPU")
        sides = {STOCK: f"{args.vllm} {args.stock}", OURS: f"{args.vllm} {args.ours}"}
        rows = [
            run_engine(model, side, args.tables_of, shlex.split(arguments))
            for model in args.models
            for side, arguments in sides.items()
        ]
        print(report(rows))
        program.record(rows=rows)


if __name__ == "__main__":
    main()
