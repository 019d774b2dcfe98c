"""What the plug-ins of vLLM and SGLang share."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from moe_ep.errors import MoEEpConfigError

FP8_BLOCK = [128, 128]
IN_PLACE_FORMATS = ("bf16", "fp8_block", "fp8_tensor", "fp8_channel")
UNGROUPED_FORMATS = ("bf16", "fp8_tensor", "fp8_channel")  # Any width can be padded.
FORMATS_OF_VARYING_SIZE = ("mxfp8", "bf16_12bit")  # EPLB cannot exchange their experts.
INTEGER_FORMATS = ("int4", "int8")
# Ranks compile minutes apart. Still we give up before the engine, so that the error names the rank.
SHARE_OF_TIMEOUT = 0.8


class UnservedError(MoEEpConfigError):
    """The reason why a layer cannot be served, as a clause."""


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise MoEEpConfigError(f"{variable} is {value!r}; set it to 1 or 0, or unset it.")
    return value == "1"


def fp8_format(block: Sequence[int] | None, scheme: Any) -> str:
    """The format of FP8 weights. `scheme` is that of compressed-tensors, or None."""
    if scheme is not None and scheme.strategy == "channel":
        return "fp8_channel"
    if block is None:
        return "fp8_tensor"
    if list(block) != FP8_BLOCK:
        raise UnservedError(f"its FP8 blocks are {block}, and not {FP8_BLOCK}")
    return "fp8_block"


def integer_format(bits: int, group: int | None, *, has_zero_points: bool) -> str:
    """The format of integer weights. A group of -1 or None is a whole row."""
    groups = (32, 64, 128) if bits == 4 else (64, 128)
    if bits not in (4, 8) or (bits == 8 and has_zero_points):
        kind = "asymmetric " * has_zero_points
        raise UnservedError(f"its weights are {kind}INT{bits}, and not INT4 or symmetric INT8")
    if group not in (*groups, -1, None):
        raise UnservedError(f"its INT{bits} groups are of {group}, and not of {groups} or a row")
    return f"int{bits}"


def summarize(engine: str, methods: Iterable[Any], layer_count: int) -> list[str]:
    """The clauses of the log's line."""
    kernels: Counter[str] = Counter()
    networks, routed, shared = set(), 0, 0
    for method in methods:
        facts = method.layer.describe()
        how = f"on {engine}'s weights in place" if method.in_place else "on packed weights"
        kernels[f"{facts['kernel']} ({facts['weight_format']}) {how}"] += 1
        routed, shared = routed + method.is_routed, shared + (facts["shared_slots"] > 0)
        if facts["hosts"] > 1:
            networks.add(f"{facts['hosts']} hosts meet by {facts['network'].rstrip('.')}")
    clauses = [f"moe_ep serves {kernels.total()} of {layer_count} MoE layers"]
    clauses += [f"{count} with {kernel}" for kernel, count in kernels.items()]
    clauses.append(
        f"it routes {routed}" + f", and runs the shared experts of {shared}" * (shared > 0)
    )
    return clauses + sorted(networks)
