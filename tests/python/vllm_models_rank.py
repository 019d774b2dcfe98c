"""One rank of test_vllm.py, on vLLM's model classes. Usage: vllm_models_rank.py FOLDER"""

import logging
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from vllm_host import passed, running

# isort: split
from transformers import AutoModelForCausalLM
from vllm import EngineArgs
from vllm.config import WeightTransferConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online import fp8  # noqa: F401
from vllm.model_executor.model_loader import get_model_loader

from moe_ep import MoEEpConfigError
from served_models import error, experts_of, routed

FOLDER = Path(sys.argv[1])


def engine_config(folder, **options):
    return EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=4,
        enforce_eager=True,
        tensor_parallel_size=2,
        distributed_executor_backend="external_launcher",
        **options,
    ).create_engine_config()


def assert_as_transformers(model, folder, bound):
    stock = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").float()
    ours = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    x, ids, weights = routed()
    assert ours
    for experts, theirs in zip(ours, experts_of(stock), strict=True):
        y = experts.forward_modular(x, weights, ids.int())
        if experts.apply_router_weight_on_input:  # Llama 4's take every token's scaled copies.
            scores = torch.zeros(len(x), 8).scatter(1, ids, weights).T
            expected = theirs(x.float() * scores[..., None]).view(8, *x.shape).sum(0)
        else:
            expected = theirs(x.float(), ids, weights)
        worst = error(tensor_model_parallel_all_reduce(y.float()), expected).max()
        assert worst < bound, (folder, worst)


def addresses_in(model):
    return {name: x.data_ptr() for name, x in model.named_parameters() if "routed_experts" in name}


def serve_and_reload(name, bound=1e-2, **options):
    """Returns our line of the log. With a `weight_transfer_config`, vLLM reloads in another way."""
    first, retrained = FOLDER / "first" / name, FOLDER / "retrained" / name
    config = engine_config(first, **options)
    with running(config), mock.patch.object(logging.Logger, "info", autospec=True) as info:
        loader = get_model_loader(config.load_config)
        model = loader.load_model(config, config.model_config)
        assert_as_transformers(model, first.with_suffix(""), bound)
        addresses = addresses_in(model)
        loader.reload_model(config, engine_config(retrained, **options).model_config, model)
        assert addresses_in(model) == addresses  # Graphs hold them.
        assert_as_transformers(model, retrained.with_suffix(""), bound)
    (line,) = [call.args[-1] for call in info.call_args_list if "moe_ep" in call.args[0].name]
    return line


def main():
    transfer = {"weight_transfer_config": WeightTransferConfig(backend="nccl")}
    for family in sorted(folder.name for folder in (FOLDER / "first").iterdir()):
        for options in transfer, {"enable_expert_parallel": True}:
            # vLLM's own loader of bf16 gpt-oss reloads nothing without it.
            line = serve_and_reload(family, **options | (transfer if family == "gpt_oss" else {}))
            count = 1 if family in ("deepseek_v3", "glm4_moe", "nemotron_h") else 2
            assert line.startswith(f"moe_ep serves {count} of {count} MoE layers; {count} with ")
            how = "(mxfp4) on packed" if "mxfp4" in family else "(bf16) on vLLM's weights in place"
            assert how in line, line
    for scheme in "fp8_per_tensor", "fp8_per_block":
        online = {"quantization": "online", "quantization_config": {"moe": scheme}}
        line = serve_and_reload("qwen3_moe", 0.14, **online)
        assert f"({scheme.replace('per_', '')}) on vLLM's weights in place" in line, line
    converted = {"additional_config": {"moe_ep": {"weight_format": "fp8_block"}}, **transfer}
    assert "(fp8_block) on packed weights" in serve_and_reload("qwen3_moe", 0.14, **converted)
    with pytest.raises(MoEEpConfigError, match="a weight_format for unquantised gpt-oss"):
        serve_and_reload("gpt_oss", **converted)

    dense = {"hf_overrides": {"first_k_dense_replace": 2}, "load_format": "dummy"}
    with pytest.raises(MoEEpConfigError, match="without vLLM's RoutedExperts"):
        serve_and_reload("deepseek_v3", **dense)
    passed()


main()
