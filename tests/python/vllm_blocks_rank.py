"""One rank of test_vllm.py, on vLLM's whole blocks. Usage: vllm_blocks_rank.py FOLDER TP DP"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from vllm_host import RANK, passed, running

# isort: split
from transformers import AutoModelForCausalLM
from vllm import EngineArgs, envs
from vllm.config import WeightTransferConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.model_executor.model_loader.reload import inplace

from moe_ep import MoEEpConfigError
from served_models import error

FOLDER, TP, DP = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
BOUNDS = {"fp8": 0.14, "mixed": 0.14}
fp8.init_fp8_linear_kernel = mock.Mock()  # vLLM has none for this host, and we need none.


def blocks_of(model):
    return [module for module in model.modules() if "experts" in module._modules]


@contextmanager
def loaded(name, records=False, **options):
    os.environ["VLLM_RELOAD_MODE"] = "auto"
    config = EngineArgs(
        str(FOLDER / name / "first"),
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=4,
        enforce_eager=True,
        tensor_parallel_size=TP,
        data_parallel_size=DP,
        distributed_executor_backend="external_launcher",
        **{"enable_expert_parallel": DP > 1} | options,
    ).create_engine_config()
    config.aux_output_config.enable_return_routed_experts = records  # Its CPU runner would refuse.
    with running(config):
        loader = get_model_loader(config.load_config)
        yield config, loader, loader.load_model(config, config.model_config)


def run(config, block, x, **context):
    counts = torch.tensor([len(x)] * DP, dtype=torch.int32)
    with set_forward_context(
        None, config, num_tokens=len(x), num_tokens_across_dp=counts, **context
    ):
        return block(x)


def assert_as_transformers(config, model, name, checkpoint):
    """Both route in fp32, so every token gets the same experts."""
    stock = AutoModelForCausalLM.from_pretrained(
        FOLDER / name / f"{checkpoint}.plain", dtype=torch.float32, experts_implementation="eager"
    )
    torch.manual_seed(RANK // TP)
    for ours, theirs in zip(blocks_of(model), blocks_of(stock), strict=True):
        for tokens in 1, 16, 40:
            x = torch.randn(tokens, stock.config.hidden_size).bfloat16()
            worst = error(run(config, ours, x), theirs(x[None].float())[0]).max()
            assert worst < BOUNDS.get(name, 1.5e-2), (name, checkpoint, tokens, worst)


def serve_and_reload(name, slots, **options):
    with loaded(name, **options) as (config, loader, model):
        for block in blocks_of(model):
            method = block.experts.routed_experts.quant_method
            assert method.is_routed and method.layer.describe()["shared_slots"] == slots, name
        assert_as_transformers(config, model, name, "first")
        addresses = [x.data_ptr() for block in blocks_of(model) for x in block.parameters()]
        config.model_config.model = str(FOLDER / name / "retrained")
        loader.reload_model(config, config.model_config, model)
        assert addresses == [x.data_ptr() for block in blocks_of(model) for x in block.parameters()]
        assert_as_transformers(config, model, name, "retrained")


def record_and_skip_padding():
    with loaded("deepseek", records=True) as (config, _, model):
        (block,), recorded = blocks_of(model), []
        block.experts.router.set_capture_fn(recorded.append)
        x, is_padding = torch.ones(5, 256).bfloat16(), torch.arange(5) > 2
        run(config, block, x, is_padding=is_padding)
        (ids,) = recorded
        assert ids.shape == (5, 2) and (ids[:3] >= 0).all() and (ids[3:] == -1).all()


def refuse_what_would_be_lost():
    key = envs.compile_factors()["MOE_EP_VLLM"]
    with loaded("deepseek") as (config, loader, model):
        assert envs.compile_factors()["MOE_EP_VLLM"] != key
        weights = loader.get_all_weights(config.model_config, model)
        down = [(key, x) for key, x in weights if "shared_experts.down_proj" in key]
        with pytest.raises(MoEEpConfigError, match="shared experts are packed"):
            model.load_weights(down)
        reload.initialize_layerwise_reload(model)
        model.load_weights([(key, -x) for key, x in down])
        with pytest.raises(MoEEpConfigError, match="lacks the weight of the shared expert's gate"):
            reload.finalize_layerwise_reload(model, config.model_config)
        assert_as_transformers(config, model, "deepseek", "first")
        weights = list(loader.get_all_weights(config.model_config, model))
        wide = [(key, torch.cat([x, x])) for key, x in weights if "shared_experts.up" in key]
        with pytest.raises(MoEEpConfigError, match=r"shared_experts.up_proj.weight has the shape"):
            inplace.reload_weights_from_iterator(config, model, wide, True)
        inplace.reload_weights_from_iterator(config, model, weights[::-1], True)
        assert_as_transformers(config, model, "deepseek", "first")


def main():
    for name, slots in {"qwen3": 0, "deepseek": 2, "fp8": 1, "gated": 1}.items():
        serve_and_reload(name, slots)
    # vLLM runs these shared experts.
    serve_and_reload("mixed", 0)
    serve_and_reload("gated", 0, weight_transfer_config=WeightTransferConfig(backend="nccl"))
    if TP > 1:
        serve_and_reload("deepseek", 0, enable_expert_parallel=True)
    record_and_skip_padding()
    refuse_what_would_be_lost()
    with loaded("deepseek", additional_config={"moe_ep": {"fuse_block": False}}) as (*_, model):
        (block,) = blocks_of(model)
        assert not block.experts.routed_experts.quant_method.is_routed
        assert block.shared_experts.down_proj.weight.numel()
    passed()


main()
