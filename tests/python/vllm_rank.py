"""One rank of test_vllm.py, on vLLM's own classes. Usage: vllm_rank.py DEVICE TP DP"""

import itertools
import os
import sys

import pytest
import torch
import vllm.platforms


class Host(vllm.platforms.Platform):
    """vLLM's wheel has kernels only for GPUs. With ours, its MoE classes need none of them."""

    _enum = vllm.platforms.PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"


if sys.argv[1] == "cpu":
    vllm.platforms.current_platform = Host()

# ruff: noqa: E402
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.plugins import load_general_plugins

from layer_problem import Problem
from moe_ep import MoEEpConfigError

DEVICE, TP, DP = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
RANK = int(os.environ["RANK"])
NAMES = (f"model.layers.{n}.mlp.experts" for n in itertools.count())
QUANTIZATIONS = {
    "bf16": lambda: None,
    "fp8_block": lambda: Fp8Config(True, weight_block_size=[128, 128]),
    "fp8_tensor": lambda: Fp8Config(True),
    "mxfp4": Mxfp4Config,
    "nvfp4": lambda: ModelOptNvFp4Config(is_checkpoint_nvfp4_serialized=True),
}
SUFFIXES = {"": "weight", "_scale": "weight_scale", "_global_scale": "weight_scale_2"}


def checkpoint(problem):
    """Tensors by expert and projection, as checkpoints name them."""
    for ours, theirs in SUFFIXES.items():
        if (w13 := getattr(problem.pack, "w13" + ours)) is None:
            continue
        theirs += "_inv" * (ours == "_scale" and problem.mode.format == "fp8_block")
        for expert, down in enumerate(getattr(problem.pack, "w2" + ours)):
            gate, up = w13[expert].chunk(2) if w13.ndim > 1 else [w13[expert]] * 2
            for name, tensor in ("gate", gate), ("up", up), ("down", down):
                yield f"{expert}.{name}_proj.{theirs}", tensor


def build(problem, t, quantization=None, **options):
    with torch.device(DEVICE):
        return FusedMoEFactory(
            *(problem.experts, problem.top_k, problem.hidden, problem.intermediate),
            params_dtype=torch.bfloat16,
            quant_config=quantization,
            prefix=next(NAMES),
            custom_routing_function=lambda **_: (t.topk_weights, t.topk_ids),
            **options,
        )


def check(config, problem, runner, t):
    experts = runner.routed_experts
    experts.quant_method.process_weights_after_loading(experts)
    assert experts.w13_weight.numel() == experts.w2_weight.numel() == 0
    counts = torch.tensor([12, 5][:DP], dtype=torch.int32)
    with set_forward_context(None, config, num_tokens=len(t.topk_ids), num_tokens_across_dp=counts):
        y = runner(t.hidden_states, torch.zeros(len(t.topk_ids), problem.experts, device=DEVICE))
    problem.assert_accurate([t], [y])


def formats(config, **options):
    for name, quantization in QUANTIZATIONS.items():
        problem = Problem(DEVICE, name, intermediate=256)
        batches = problem.batches([12, 5])
        t = batches[RANK % 2 if options.get("is_sequence_parallel") else RANK // TP]
        t.topk_ids[1] = -1
        runner = build(problem, t, quantization(), **options)
        assert list(runner.load_weights(checkpoint(problem)))
        check(config, problem, runner, t)


def gpt_oss(config):
    options = {"activation": "swiglu_oai", "w13_order": "interleaved"}
    problem = Problem(DEVICE, "mxfp4", options=options, biases=True)
    problem.pack.w2_bias.copy_(problem.pack.w2_bias.bfloat16())
    t = problem.batches([12, 5])[RANK // TP]
    runner = build(problem, t, GptOssMxfp4Config(), activation="swigluoai", has_bias=True)
    mine = problem.shard(RANK, TP * DP)
    for name, parameter in runner.routed_experts.named_parameters():  # As its model does.
        tensor = getattr(mine, name.replace("_weight", ""))
        parameter.data.copy_(tensor if "bias" in name else tensor.view(torch.uint8))
    check(config, problem, runner, t)


def refusals():
    problem = Problem(DEVICE)
    with pytest.raises(MoEEpConfigError, match=r"activation is 'gelu'.*unset MOE_EP_VLLM"):
        build(problem, None, activation="gelu")
    with pytest.raises(MoEEpConfigError, match=r"swiglu_alpha is 2.0, and not 1.702"):
        build(problem, None, activation="swigluoai", swiglu_alpha=2.0)


def no_kernel(*_, **__):
    return None, None


def main():
    torch.set_num_threads(1)
    load_general_plugins()
    if DEVICE == "cpu":  # These methods insist on choosing one of vLLM's kernels, which we replace.
        mxfp4.select_mxfp4_moe_backend = mxfp4.select_deepseek_v4_mxfp4_moe_backend = no_kernel
        modelopt.select_nvfp4_moe_backend = no_kernel
    parallel = ParallelConfig(
        tensor_parallel_size=TP,
        data_parallel_size=DP,
        enable_expert_parallel=True,
        distributed_executor_backend="external_launcher",
    )
    config = VllmConfig(parallel_config=parallel, additional_config={"moe_ep": {"timeout_s": 200}})
    config.scheduler_config.max_num_batched_tokens = 16
    with set_current_vllm_config(config), torch.inference_mode():
        init_distributed_environment(TP * DP, RANK, "env://", RANK, "gloo")
        initialize_model_parallel(TP, backend="gloo")
        formats(config)
        gpt_oss(config)
        refusals()
        if DP == 1 and get_tp_group().world_size > 1:
            formats(config, is_sequence_parallel=True)
            config.parallel_config.enable_expert_parallel = False
            formats(config)
    os.write(1, f"rank {RANK} passed\n".encode())


main()
