"""vLLM's Triton MoE kernel, with its own launcher and its own choice of tiles.

The few functions needed are taken from the installed package's source, and it is never imported.
Our kernels sort, quantise, activate and sum.
"""

from __future__ import annotations

import ast
import functools
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from moe_ep import MoEEpTensors
from moe_ep.bench.peers import vllm_package
from moe_ep.bench.peers.glue import Pipeline, Sorter
from moe_ep.bench.peers.problem import BLOCK, Prepare, Problem
from moe_ep.bench.timing import Call

_FOLDER = vllm_package.FOLDER / "model_executor/layers/fused_moe"
_FUNCTIONS = {
    "utils.py": {"enable_swap_ab"},
    "fused_moe.py": {
        "write_zeros_to_output",
        "fused_moe_kernel",
        "invoke_fused_moe_triton_kernel",
        "get_default_config",
    },
}


def _capability() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def _load() -> SimpleNamespace:
    """The functions, among names that stand for vLLM's defaults on an NVIDIA GPU."""
    names: dict[str, Any] = {
        "__name__": "vllm_fused_moe",
        "functools": functools,
        "Any": Any,
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "current_platform": SimpleNamespace(
            is_cuda=lambda: True,
            is_rocm=lambda: False,
            is_device_capability=lambda number: _capability() == number,
            is_device_capability_family=lambda number: _capability() // 10 == number // 10,
        ),
        "resolve_moe_use_td": lambda: False,
        "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
        "set_triton_allocator": lambda _: None,  # Descriptors made on the host need no scratch.
    }
    for file, wanted in _FUNCTIONS.items():
        tree = ast.parse((_FOLDER / file).read_bytes())
        found = {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef)}
        if lacking := wanted - set(found):
            raise ImportError(f"its {file} lacks {', '.join(sorted(lacking))}; install vllm 0.36")
        tree.body = [node for name, node in found.items() if name in wanted]
        exec(compile(tree, _FOLDER / file, "exec"), names)
    return SimpleNamespace(**names)


_VLLM = _load()


def _tuned_configs(problem: Problem) -> tuple[str, dict[int, dict[str, int]]]:
    """The sizes and contents of vLLM's table for this card and format that is nearest the layer.

    Some tables name only the card's family, such as NVIDIA_H100.
    """
    words = torch.cuda.get_device_name().split()
    fp8 = problem.format.activations == "fp8"
    kind = ",dtype=fp8_w8a8,block_shape=[128,128]" if fp8 else ""
    endings = tuple(f"device_name={'_'.join(card)}{kind}.json" for card in (words, words[:2]))
    sizes = (problem.shape.experts, problem.shape.intermediate)

    def distance(path: Path) -> float:
        found = (int(part[2:]) for part in path.name.split(",")[:2])
        return sum(max(a / b, b / a) for a, b in zip(found, sizes, strict=True))

    files = sorted(path for path in (_FOLDER / "configs").iterdir() if path.name.endswith(endings))
    if not files:
        return "", {}
    nearest = min(files, key=distance)
    table = json.loads(nearest.read_bytes())
    configs = {int(tokens): config for tokens, config in table.items() if tokens.isdecimal()}
    return nearest.name.partition(",device_name")[0], configs


def build(problem: Problem) -> Prepare:
    """Tries vLLM's default tiles and its tuned ones."""
    fp8 = problem.format.activations == "fp8"
    if fp8:
        problem = problem.in_whole_blocks()
    shape, weights = problem.shape, problem.weights
    tuned_for, tuned = _tuned_configs(problem)
    block_shape = [BLOCK, BLOCK] if fp8 else None

    def forward_with(config: dict[str, int], batch: MoEEpTensors, pipeline: Pipeline) -> Call:
        ids, tile = batch.topk_ids, config["BLOCK_SIZE_M"]
        sorter = Sorter(ids, shape.experts, tile)
        routing = (sorter.order, sorter.tile_experts, sorter.starts[-1:])
        # As in vLLM, pairs that are few against the experts get a tile each, unsorted.
        unsorted = 4 * ids.numel() <= shape.experts
        if unsorted:
            routing = (None, ids.flatten(), ids.new_full((1,), ids.numel() * tile))

        def multiply(
            name: str, values: torch.Tensor, scales: torch.Tensor | None, out: torch.Tensor
        ) -> None:
            _VLLM.invoke_fused_moe_triton_kernel(
                *(values, getattr(weights, name), out.unflatten(0, ids.shape)),
                *(scales, getattr(weights, f"{name}_scale"), None, *routing),
                mul_routed_weight=False,
                top_k=len(out) // len(values),
                config=config,
                compute_type=tl.bfloat16,
                use_fp8_w8a8=fp8,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=block_shape,
            )

        def forward() -> torch.Tensor:
            if not unsorted:
                sorter()
            return pipeline(*(functools.partial(multiply, name) for name in ("w13", "w2")))

        return forward

    def prepare(batch: MoEEpTensors) -> dict[str, Call]:
        tokens = batch.num_tokens
        sizes = (shape.experts, shape.intermediate, shape.hidden, shape.top_k)
        dtype = "fp8_w8a8" if fp8 else None
        configs = {"default": _VLLM.get_default_config(tokens, *sizes, dtype, block_shape)}
        if tuned:
            nearest = min(tuned, key=lambda count: abs(count - tokens))
            configs[f"tuned for {tuned_for}"] = tuned[nearest]
        pipeline = Pipeline(shape, batch, BLOCK if fp8 else 0)
        return {name: forward_with(each, batch, pipeline) for name, each in configs.items()}

    return prepare
