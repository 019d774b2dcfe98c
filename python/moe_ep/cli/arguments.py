"""The command line's grammar."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from moe_ep.console.arguments import DEVICE, whole_number

_SHAPES = (
    "small, dsv3, dsv4pro, qwen3, mixtral, gptoss, dsv4flash, qwen3.5, glm4.7, "
    "or HIDDENxINTERMEDIATExEXPERTSxTOPK"
)
_MODEL = "a known name such as deepseek-v3, a config.json, a folder or a hub id"
_PEERS = (
    "torch, deepgemm, humming, vllm, flashinfer or flashinfer_12bit, in the order to run them "
    "(default: all)"
)
_FORMATS = (
    "bf16",
    "fp8_block",
    "fp8_tensor",
    "mxfp8",
    "mxfp4_fp8",
    "mxfp4",
    "nvfp4",
    "int4",
    "int4_fp8",
    "fp8_channel",
    "fp8_channel_bf16",
    "int4_zeros",
    "int8",
    "bf16_12bit",
)
_ACTIVATIONS = ("swiglu", "swiglu_oai", "relu2", "situ", "geglu")
_LAYOUTS = ("expert_major", "rank_major", "high_throughput")
_MAX_RANKS = 64
_MAX_TOKENS = 131072


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds above 0, up to a day"
        )
    return float(text)


def _number(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low:g} to {high:g}")
        return float(text)

    return number


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _version() -> str:
    try:
        return version("moe_ep")
    except PackageNotFoundError:
        return "(a source tree that is not installed)"


def make_parser() -> argparse.ArgumentParser:
    """The parser of `moe-ep` and its commands."""
    parser = argparse.ArgumentParser(
        prog="moe-ep", description="Run and measure an expert-parallel MoE layer."
    )
    version = f"moe-ep {_version()}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in (
        ("run", "run one layer over several ranks and check it against the reference", _add_run),
        ("bench", "time the layer against the hardware's floor and its peers", _add_bench),
        ("tune", "find a layer's fastest knobs and record them in the knob cache", _add_tune),
        ("doctor", "say what works here and, for what does not, why and the remedy", _add_doctor),
        ("plan", "predict a layer's time and memory on a cluster, and recommend a path", _add_plan),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument("--version", action="version", version=version)
        add_arguments(command)
    return parser


def _whole(low: int, high: int, metavar: str = "N") -> dict[str, Any]:
    return {"type": whole_number(low, high), "metavar": metavar}


def _ranks(default: int) -> dict[str, Any]:
    text = f"ranks, as threads (default: {default}, or the processes of torchrun, mpirun or srun)"
    return _whole(1, _MAX_RANKS) | {"help": text}


_TOKENS = _whole(1, _MAX_TOKENS, "T")
_SECONDS: dict[str, Any] = {"type": _seconds, "metavar": "S"}
_FILE: dict[str, Any] = {"type": _path, "metavar": "FILE"}
_ACTIVATION: dict[str, Any] = {
    "choices": _ACTIVATIONS,
    "help": "(default: the model's own, or swiglu)",
}


def _add_doctor(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--require",
        action="append",
        default=[],
        choices=("cpu", "cuda", "peer", "nccl_ep", "nixl_ep", "nvshmem", "launcher", "pairs"),
        help="exit with 1 unless this part is available; may be repeated",
    )
    command.add_argument(
        "--timeout",
        type=whole_number(1, 3600),
        default=60,
        metavar="S",
        help="under a launcher, how long to wait for another rank (default: 60)",
    )
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _add_run(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--ranks", **_ranks(4))
    source = command.add_mutually_exclusive_group()
    source.add_argument("--model", help=f"{_MODEL}; the first two run random weights")
    source.add_argument("--shape", metavar="NAME", help=f"random weights: {_SHAPES}")
    add("--layer", **_whole(0, 9999, "L"), help="the model's layer (default: its first MoE layer)")
    add("--routing", **_FILE, help="recorded routing (default: uniform)")
    add("--trace", metavar="NAME", help="the trace to use (default: the file's first by name)")
    add(
        "--tokens",
        **_whole(0, _MAX_TOKENS, "T"),
        nargs="+",
        default=[64],
        help="tokens on every rank, or a count for each rank (default: 64)",
    )
    add(
        "--format",
        choices=_FORMATS,
        help="weight format; _fp8 adds FP8 activations (default: the model's own, or bf16)",
    )
    add("--activation", **_ACTIVATION)
    add("--clamp", type=float, metavar="V", help="limit gate and up (default: the model's own)")
    add(
        "--apply-weight-on-input",
        action=argparse.BooleanOptionalAction,
        help="weight the tokens, not the experts' outputs (default: as the model does)",
    )
    add(
        "--backend",
        choices=("mega", "peer", "nccl_ep", "nixl_ep"),
        default="mega",
        help="the fused layer, or a transport of the split layer (default: mega)",
    )
    add("--layout", choices=_LAYOUTS, help="of the split layer (default: expert_major)")
    add("--timeout", **_SECONDS, default=600.0, help="wait for a peer (default: 600)")
    add("--device", help=DEVICE)


def _add_bench(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", help=f"{_MODEL}: a whole layer of it, with random weights")
    add(
        "--shapes",
        nargs="*",
        metavar="NAME",
        help=f"{_SHAPES} (default: dsv3 to gptoss on a GPU, small on the CPU)",
    )
    add("--formats", nargs="+", choices=_FORMATS, help="(default: the model's own, or all)")
    add("--activation", **_ACTIVATION)
    add(
        "--tokens",
        **_TOKENS,
        nargs="+",
        help="(default: 1 16 128 512 2048 8192; the first three on the CPU)",
    )
    add("--routing", **_FILE, help="also run every trace of this file")
    add(
        "--ranks",
        **_whole(2, _MAX_RANKS),
        nargs="+",
        help="in place of the grid, measure the protocol overhead of N ranks sharing the device",
    )
    add(
        "--split",
        action="store_true",
        help="also measure dispatch and combine, and the split layer in each cell of the grid",
    )
    add("--layouts", nargs="+", choices=_LAYOUTS, help="of that layer (default: expert_major)")
    peers = command.add_mutually_exclusive_group()
    peers.add_argument("--peers", nargs="+", metavar="NAME[:FORMAT,...]", help=_PEERS)
    peers.add_argument("--no-peers", action="store_true", help="time this layer alone")
    add(
        "--seconds",
        **_SECONDS,
        default=0.25,
        help="time to spend on each measurement, within 10 to 200 replays (default: 0.25)",
    )
    add("--json", **_FILE, help="write the results, as the run goes")
    add("--plot", **_FILE, help="draw efficiency against tokens (.png, .svg)")
    add("--trace", **_FILE, help="write each cell's timeline, for Perfetto")
    add("--commit", help="the commit to record (default: the current folder's git HEAD)")
    add("--device", help=DEVICE)


def _add_tune(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", help=f"{_MODEL}: tune its sizes in its format")
    for name in ("--hidden", "--intermediate", "--num-experts", "--topk"):
        add(name, **_whole(1, 2**20), help="needed without --model")
    add(
        "--max-tokens",
        **_whole(1, _MAX_TOKENS, "M"),
        nargs="+",
        required=True,
        help="an entry each",
    )
    kernel = command.add_mutually_exclusive_group()
    kernel.add_argument(
        "--dtype",
        choices=("nvfp4", "mxfp8_e4m3", "mxfp8_e5m2"),
        help="tune the named config of this number format (default without --model: nvfp4)",
    )
    kernel.add_argument("--format", choices=_FORMATS, help="tune AutoMegaMoeConfig instead")
    add("--combine-dtype", choices=("bf16", "mxfp8", "nvfp4"), default="bf16", help="with nvfp4")
    add("--gate-up-clamp", type=float, metavar="V")
    add("--ranks", **_ranks(1))
    add(
        "--sweep",
        choices=("default", "schedule"),
        default="default",
        help="schedule keeps block_tokens, and starts from the cache's knobs",
    )
    add("--base-knobs", metavar="JSON", help="the knobs to start from")
    add("--max-candidates", **_whole(1, 1000), help="(default: all)")
    add("--allow-nondeterministic", action="store_true", help="no effect: no knob changes a result")
    add("--live-tokens", **_TOKENS, help="tokens in a timed call (default: M)")
    add("--skew", type=float, metavar="S", help="one expert's load over the mean (default: even)")
    add("--warmup-iters", **_whole(0, 1000), default=3, help="(default: 3)")
    add("--timed-iters", **_whole(1, 1000), default=10, help="(default: 10)")
    add("--seed", **_whole(0, 2**62), default=0, help="(default: 0)")
    add("--device", help=DEVICE)


def _add_plan(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    amount = _number(0.001, 100000)
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help=_MODEL)
    source.add_argument("--shape", metavar="HIDDENxINTERMEDIATExEXPERTSxTOPK", help="all experts")
    add("--format", choices=_FORMATS, help="(default: the model's own, or bf16)")
    add("--activation", **_ACTIVATION)
    add("--gpus", **_whole(1, 256), nargs="+", default=[8], help="(default: 8)")
    add("--tokens", **_TOKENS, nargs="+", default=[128], help="on each GPU (default: 128)")
    add(
        "--max-tokens",
        **_whole(1, _MAX_TOKENS, "M"),
        help="max_tokens_per_rank (default: the most T)",
    )
    add("--gpus-per-node", **_whole(1, 256), help="(default: 8)")
    for name, where in (
        ("link", "within its node (default: 360)"),
        ("network", "to other nodes (default: 50)"),
    ):
        add(
            f"--{name}",
            dest=f"{name}_gb_per_s",
            type=amount,
            metavar="GB/S",
            help=f"gigabytes a second that a GPU sends {where}",
        )
    add(
        "--imbalance",
        type=_number(1, 256),
        metavar="X",
        help="the busiest GPU's load over the mean (default: 1)",
    )
    add(
        "--layers",
        **_whole(1, 1000),
        help="count only so many MoE layers (default: a model's layers and other weights; else 1)",
    )
    add(
        "--other-weights",
        dest="other_weights_gb",
        type=_number(0, 100000),
        metavar="GB",
        help="that each GPU holds beside the routed experts (default: all of the model's)",
    )
    add("--memory", dest="memory_gb", type=amount, metavar="GB", help="of each GPU (default: 80)")
    add("--calibration", **_FILE, help="another card's constants (default: H100)")
    add("--json", action="store_true", help="print JSON instead of tables")
