"""One rank of test_vllm.py, on vLLM's own MoE layer. Usage: vllm_rank.py TP DP"""

import itertools
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from vllm_host import RANK, passed, running

# isort: split
from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed import get_ep_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptFp8Config,
    ModelOptMxFp8Config,
    ModelOptNvFp4Config,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

from format_oracle import unpack_nibbles
from layer_problem import Problem
from moe_ep import MoEEpConfigError, MoEEpMegaLayer, MoEEpTransportError
from moe_ep.reference import ERROR_BOUNDS, compare, reference_forward

TP, DP = int(sys.argv[1]), int(sys.argv[2])
NAMES = (f"model.layers.{n}.mlp.experts" for n in itertools.count())
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return CompressedTensorsConfig.from_config({"format": format, "config_groups": {"g": group}})


def fp8_compressed(strategy, inputs, **weights):
    return compressed("float-quantized", FP8 | {"strategy": strategy} | weights, FP8 | inputs)


def integers(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    return compressed("pack-quantized", weights | changes)


def awq():
    return AutoAWQConfig.from_config({"bits": 4, "group_size": 32, "zero_point": True})


def gptq(bits):
    config = {"bits": bits, "group_size": 128, "desc_act": False, "sym": True}
    return AutoGPTQConfig.from_config(config)


def modelopt_fp8():
    return ModelOptFp8Config.from_config({"quantization": {"quant_algo": "FP8"}})


PLAIN = {"": "weight", "_scale": "weight_scale", "_global_scale": "weight_scale_2"}
PACKED = {"": "weight_packed", "_scale": "weight_scale", "_global_scale": "weight_global_scale"}
BLOCK = PLAIN | {"_scale": "weight_scale_inv"}
GROUPS = {"strategy": "group", "group_size": 128, "dynamic": True}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16}
MXFP4 = FP4 | {"strategy": "group", "group_size": 32}
MXFP8 = FP8 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
BY_TOKEN = {"strategy": "token", "dynamic": True}
ASYMMETRIC = PACKED | {"_zero_point": "weight_zero_point"}
GPTQ = {"": "qweight", "_scale": "scales"}
AWQ = GPTQ | {"_zero_point": "qzeros"}
# Our mode, vLLM's config, and the names in such a checkpoint.
QUANTIZATIONS = [
    ("bf16", lambda: None, PLAIN),
    ("fp8_block", lambda: Fp8Config(True, weight_block_size=[128, 128]), BLOCK),
    ("fp8_tensor", lambda: Fp8Config(True), PLAIN),
    ("fp8_block", lambda: fp8_compressed("block", GROUPS, block_structure=[128, 128]), PLAIN),
    ("fp8_tensor", lambda: fp8_compressed("tensor", {"strategy": "tensor"}), PLAIN),
    ("fp8_tensor", modelopt_fp8, PLAIN),
    ("fp8_channel", lambda: fp8_compressed("channel", BY_TOKEN), PLAIN),
    ("mxfp4", Mxfp4Config, PLAIN),
    ("mxfp4", lambda: compressed("mxfp4-pack-quantized", MXFP4), PACKED),
    ("mxfp4", lambda: compressed("mxfp4-pack-quantized", MXFP4, FP8 | GROUPS), PACKED),
    ("nvfp4", lambda: ModelOptNvFp4Config(is_checkpoint_nvfp4_serialized=True), PLAIN),
    ("nvfp4", lambda: compressed("nvfp4-pack-quantized", NVFP4), PACKED),
    ("int4", integers, PACKED),
    ("uint4_64", lambda: integers(symmetric=False, group_size=64), ASYMMETRIC),
    ("int8", lambda: integers(num_bits=8, group_size=128), PACKED),
    ("uint4", awq, AWQ),
    ("int4_128", lambda: gptq(4), GPTQ),
    ("int8", lambda: gptq(8), GPTQ),
    ("mxfp8", lambda: compressed("mxfp8-quantized", MXFP8, MXFP8 | {"dynamic": True}), PLAIN),
    ("mxfp8", lambda: ModelOptMxFp8Config(True, None, []), PLAIN),
]


def in_words(numbers, bits, order=None):
    """int32, along the last axis, with earlier numbers in lower bits unless `order` says."""
    groups = numbers.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (groups << torch.arange(0, 32, bits)).sum(-1).int()


def as_stored(tensor, field, names):
    """One matrix's codes, scales or zero points, as a checkpoint with such names has them."""
    if tensor.dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
        return tensor.view(torch.uint8)
    if names[field] == "weight_global_scale":
        return 1 / tensor
    if tensor.dtype == torch.int8 and names is not PLAIN:
        tensor = in_words(tensor.int() + 128, 8)
    if names is AWQ and field != "_scale":
        numbers = tensor if field else unpack_nibbles(tensor)
        return in_words(numbers.T, 4, [0, 2, 4, 6, 1, 3, 5, 7])
    if field == "_zero_point":
        return in_words(tensor.T, 4).T
    return tensor.T if names in (AWQ, GPTQ) else tensor


def checkpoint(problem, names=PLAIN):
    """Tensors by expert and projection, as checkpoints name them."""
    for ours, theirs in names.items():
        if (w13 := getattr(problem.pack, "w13" + ours)) is None:
            continue
        for expert, down in enumerate(getattr(problem.pack, "w2" + ours)):
            gate, up = w13[expert].chunk(2) if w13.ndim > 1 else [w13[expert]] * 2
            for name, tensor in ("gate", gate), ("up", up), ("down", down):
                yield f"{expert}.{name}_proj.{theirs}", as_stored(tensor, ours, names)


def build(problem, t=None, quantization=None, dtype=torch.bfloat16, **options):
    return FusedMoEFactory(
        *(problem.experts, problem.top_k, problem.hidden, problem.intermediate),
        params_dtype=dtype,
        quant_config=quantization,
        prefix=next(NAMES),
        custom_routing_function=lambda **_: (t.topk_weights, t.topk_ids),
        **options,
    )


def finish_loading(runner):
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)


def check(config, problem, runner, t):
    counts = torch.tensor([12, 5][:DP], dtype=torch.int32)
    with set_forward_context(None, config, num_tokens=len(t.topk_ids), num_tokens_across_dp=counts):
        x = t.hidden_states.to(runner.routed_experts.params_dtype)
        y = runner(x, torch.zeros(len(t.topk_ids), problem.experts))
    assert y.dtype == x.dtype
    y = y.bfloat16()
    if problem.mode.format in ("fp8_tensor", "fp8_channel") and problem.intermediate % 256:
        # A rank rounds its own activations, in other groups of 128 than the oracle's.
        exact = reference_forward(problem.pack, t.hidden_states, t.topk_ids, t.topk_weights)
        assert compare(y, exact).meets(ERROR_BOUNDS["fp8"])
    else:
        problem.assert_accurate([t], [y])


def serve(config, problem, quantization=None, names=PLAIN, **options):
    t = problem.batches([12, 5])[RANK % 2 if options.get("is_sequence_parallel") else RANK // TP]
    t.topk_ids[1] = -1
    runner = build(problem, t, quantization, **options)
    if problem.mode.format != "mxfp4":  # Whatever vLLM leaves uninitialised must not matter.
        for name, parameter in runner.routed_experts.named_parameters():
            if name.endswith("weight"):
                parameter.data.view(torch.uint8).fill_(255)
    assert list(runner.load_weights(checkpoint(problem, names)))
    finish_loading(runner)
    check(config, problem, runner, t)
    return runner, t


def each_way(config, quantizations):
    """Packed, and then in place for the formats that can be."""
    for name, quantization, names in quantizations:
        yield name, quantization, names
        if name.startswith(("bf16", "fp8")):
            with mock.patch.dict(config.additional_config["moe_ep"], weights_in_place=True):
                yield name, quantization, names


def formats(config, **options):
    for name, quantization, names in each_way(config, QUANTIZATIONS):
        problem = Problem("cpu", name, intermediate=256)
        runner, t = serve(config, problem, quantization(), names, **options)
        experts = runner.routed_experts
        in_place = bool(getattr(experts, f"w2_{names['']}").numel())
        assert in_place == ("weights_in_place" in config.additional_config["moe_ep"])
        if in_place:
            problem = Problem("cpu", name, intermediate=256, seed=1)
            assert list(runner.load_weights(checkpoint(problem, names)))
            check(config, problem, runner, t)
        else:
            packed_bytes = experts.quant_method.layer.describe()["packed_weight_bytes"]
            assert 1 <= sum(x.nbytes for x in experts.parameters()) / packed_bytes < 1.01


def float16_models(config):
    """As AWQ's and GPTQ's checkpoints mostly are."""
    for name, quantization, names in QUANTIZATIONS:
        if names in (AWQ, GPTQ, BLOCK):
            serve(config, Problem("cpu", name), quantization(), names, dtype=torch.float16)


def awkward_widths(config):
    """A rank has 176 columns of GLM-4.5-Air on 8 GPUs, and 192 of Qwen3-235B."""
    for name, quantization, names in each_way(config, QUANTIZATIONS[:7]):
        width = 384 if name == "fp8_block" else 352
        serve(config, Problem("cpu", name, intermediate=width), quantization(), names)


def own_classes_and_activations(config):
    options = {"activation": "swiglu_oai", "w13_order": "interleaved"}
    problem = Problem("cpu", "mxfp4", options=options, biases=True)
    problem.pack.w2_bias.copy_(problem.pack.w2_bias.bfloat16())
    t, kind = problem.batches([12, 5])[RANK // TP], {"routed_experts_cls": GptOssRoutedExperts}
    runner = build(problem, t, GptOssMxfp4Config(), activation="swigluoai", has_bias=True, **kind)
    for name, parameter in runner.routed_experts.named_parameters():  # As its model does.
        for expert, tensor in enumerate(getattr(problem.pack, name.replace("_weight", ""))):
            tensor = tensor if "bias" in name else tensor.view(torch.uint8)
            parameter.weight_loader(
                parameter, tensor, name, f"gpt_oss_{name.split('_')[0]}", expert
            )
    finish_loading(runner)
    check(config, problem, runner, t)

    situ = {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    problem = Problem("cpu", options={"activation": "situ"})
    runner, _ = serve(config, problem, routed_experts_cls=TransformersRoutedExperts, **situ)
    assert runner.routed_experts.quant_method.experts_cls is MoEEpMegaLayer


def expert_moves(config, name, quantization, names):
    """vLLM's balancer moves the rows that `get_expert_weights` gives it, and renames the ids."""
    problem = Problem("cpu", name)
    with mock.patch.object(config.parallel_config, "enable_eplb", True):
        runner, t = serve(config, problem, quantization(), names)
    before = torch.arange(problem.experts)
    after, group = before.roll(3), get_ep_group().cpu_group
    weights = list(runner.get_expert_weights())
    moved = [torch.cat(gathered(rows, group))[after].chunk(2)[RANK] for rows in weights]
    for rows, new in zip(weights, moved, strict=True):
        rows.view(torch.uint8).copy_(new)
    logical = replace(t, topk_ids=t.topk_ids.clone())
    t.topk_ids.copy_(torch.where(t.topk_ids < 0, -1, after.argsort()[t.topk_ids]))
    check(config, problem, runner, logical)


def gathered(rows, group):
    parts = [torch.empty_like(rows.view(torch.uint8)) for _ in range(2)]
    torch.distributed.all_gather(parts, rows.view(torch.uint8), group)
    return parts


def refusals(config):
    class Own(RoutedExperts):
        def forward_modular(self, *_, **__):
            raise AssertionError

    problem = Problem("cpu")
    options = config.additional_config["moe_ep"]
    for message, arguments in {
        r"layers.\d+.mlp.experts: its activation is 'gelu'": {"activation": "gelu"},
        "swiglu_alpha is 2.0, and not 1.702": {"activation": "swigluoai", "swiglu_alpha": 2.0},
        "situ_beta is 2.0, and not 4.0": {"activation": "situ", "activation_situ_beta": 2.0},
        "Own's own way to run the experts": {"routed_experts_cls": Own},
        "torch.float16, in place of --dtype bfloat16": {"dtype": torch.float16},
        "asymmetric INT8": {"quantization": integers(num_bits=8, symmetric=False)},
        "INT4 groups are of 16": {"quantization": integers(group_size=16)},
        r"blocks are \[64, 64\]": {"quantization": Fp8Config(True, weight_block_size=[64, 64])},
    }.items():
        with pytest.raises(MoEEpConfigError, match=f"{message}.*leave_to_vllm"):
            build(problem, **arguments)
    with mock.patch.dict(options, leave_to_vllm=True):
        method = build(problem, activation="gelu").routed_experts.quant_method
        assert type(method).__module__.startswith("vllm.")
        with pytest.raises(NotImplementedError, match="No WNA16 MoE backend"):  # On this host.
            build(problem, quantization=integers(group_size=16))
    with (
        mock.patch.dict(options, weights_in_place=True),
        pytest.raises(MoEEpConfigError, match="weights_in_place is true, which takes bf16"),
    ):
        build(problem, quantization=integers())
    with mock.patch.dict(options, weights_in_place=True, weight_format="bf16"):
        runner, _ = serve(config, Problem("cpu", ranks=2))
        assert runner.routed_experts.quant_method.in_place
    in_place = {"weights_in_place": True}
    for message, (has_eplb, given) in {
        "EPLB cannot exchange experts with": (True, {"weight_format": "bf16_12bit"}),
        "spare_slots cannot be used with --enable-eplb": (True, {"spare_slots": 2}),
        "'fp8_block' needs packed weights": (False, in_place | {"weight_format": "fp8_block"}),
        "spare_slots=2 needs packed weights": (False, in_place | {"spare_slots": 2}),
        "'weight_fromat'; did you mean 'weight_format'": (False, {"weight_fromat": "fp8_block"}),
        "top_k is not an option of the plug-in, since the model": (False, {"top_k": 1}),
        "activation is not an option of the plug-in": (False, {"activation": "geglu"}),
    }.items():
        with (
            mock.patch.dict(options, given, leave_to_vllm=True),  # It excuses none of these.
            mock.patch.object(config.parallel_config, "enable_eplb", has_eplb),
            pytest.raises(MoEEpConfigError, match=message),
        ):
            build(problem)
    if DP > 1:
        with pytest.raises(MoEEpConfigError, match=r'7 experts do not .* 2 ranks.*experts": 1}'):
            build(Problem("cpu", ranks=1, experts=7))


def a_step_that_recorded_an_error_gives_no_output(config):
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    silent = MoEEpTransportError("forward", 1, "rank 1 was silent")
    alive = serve(config, Problem("cpu"))
    step = mock.MagicMock(_has_fault=None, _has_fault_gpu=None)
    with (
        mock.patch.object(MoEEpMegaLayer, "raise_recorded_errors", side_effect=silent),
        pytest.raises(MoEEpTransportError),
    ):
        AsyncOutput.get_output(step)
    assert alive and step.copy_event.synchronize.called


def main():
    parallel = ParallelConfig(
        tensor_parallel_size=TP,
        data_parallel_size=DP,
        enable_expert_parallel=True,
        distributed_executor_backend="external_launcher",
    )
    config = VllmConfig(parallel_config=parallel, additional_config={"moe_ep": {}})
    config.scheduler_config.max_num_batched_tokens = 16
    with running(config):
        formats(config)
        own_classes_and_activations(config)
        for each in each_way(config, [x for x in QUANTIZATIONS if x[0] != "mxfp8"]):
            expert_moves(config, *each)
        float16_models(config)
        refusals(config)
        a_step_that_recorded_an_error_gives_no_output(config)
        if TP > 1:
            formats(config, is_sequence_parallel=True)
            config.parallel_config.enable_expert_parallel = False
            formats(config)
            own_classes_and_activations(config)
            awkward_widths(config)
    passed()


main()
