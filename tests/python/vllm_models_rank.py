"""One rank of test_vllm.py, on vLLM's model classes. Usage: vllm_models_rank.py FOLDER"""

import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch

from vllm_host import RANK, passed, running

# isort: split
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from vllm import EngineArgs
from vllm.config import WeightTransferConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import direct, inplace, layerwise, lifecycle

from engine_checkpoints import misfits, names_that_load, save_misfit, save_narrow
from moe_ep import MoEEpConfigError
from moe_ep.integrations import updates
from moe_ep.integrations.vllm.reloads import guard_of
from served_models import error, experts_of, routed

FOLDER = Path(sys.argv[1])
QWEN, BF16_OSS = "qwen3.bf16", "gpt_oss.bf16"


def engine_config(folder, **options):
    return EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=4,
        enforce_eager=True,
        language_model_only=True,
        tensor_parallel_size=2,
        distributed_executor_backend="external_launcher",
        **options,
    ).create_engine_config()


def assert_as_transformers(model, folder, bound):
    stock = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").float()
    ours = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    _, ids, weights = routed()
    x = torch.randn(len(ids), stock.config.hidden_size).bfloat16()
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


def state_of(model):
    return [x.detach().flatten().view(torch.uint8).clone() for x in model.parameters()]


def assert_refuses_misfits(config, model, folder):
    """From disk or in a list, not a bit changes."""
    before, source = state_of(model), config.model_config.model
    for tensors, message in misfits(folder):
        with pytest.raises(MoEEpConfigError, match=message):
            if "lacks" in message:  # A list need bring only this rank's experts.
                path = save_misfit(folder, tensors, f"misfit{RANK}")
                inplace.reload_weights(config, model, None, path, True)
            else:
                inplace.reload_weights_from_iterator(config, model, list(tensors.items()), True)
    with pytest.raises(MoEEpConfigError, match="has the shape"):
        inplace.reload_weights(config, model, None, save_narrow(folder, f"misfit{RANK}"), True)
    assert config.model_config.model == source
    assert all(map(torch.equal, state_of(model), before))


def assert_takes_the_names_that_vllm_does(config, model, folder):
    def send(tensors):
        attention = {
            key: x for key, x in first.items() if "attn" in key
        }  # In place, all must come.
        try:
            weights = list((attention | tensors).items())
            inplace.reload_weights_from_iterator(config, model, weights, True)
        except MoEEpConfigError as refusal:
            return str(refusal)
        return None

    first = load_file(folder / "first/model.safetensors")
    taken = names_that_load(folder, send, lambda: state_of(model))
    mapped = {"another family's"} if folder.name == "mixtral.bf16" else set()
    peft = set() if version("vllm").startswith("0.35.") else {"PEFT's"}
    assert taken == {"fused", "stacked", "stacked, with _scale"} | mapped | peft, (folder, taken)


def assert_survives_bad_streams(config, loader, model):
    """These bring the first weights again, so the model must answer as before."""

    def reload(weights):
        inplace.reload_weights_from_iterator(config, model, weights, True)

    def transfer(weights):
        lifecycle.start_reload(model)
        for pair in weights:
            model.load_weights([pair])
        lifecycle.finish_reload(model, config.model_config, torch.device("cpu"))

    def cut_short(weights):
        yield from weights[: len(weights) // 2]
        raise OSError("gone")

    weights = list(loader.get_all_weights(config.model_config, model))
    for send in reload, transfer:
        with pytest.raises(MoEEpConfigError, match=r"lacks the weight of expert \d's up proj"):
            send(pair for pair in weights if ".up_proj" not in pair[0])
        with pytest.raises(MoEEpConfigError, match=r"up_proj.weight has the shape \[8, 256\]"):
            send((key, x[:8] if ".up_proj" in key else x) for key, x in weights)
    with pytest.raises(OSError, match="gone"):
        reload(cut_short(weights))
    if not direct.reloads_directly(model):  # A trainer calls these itself, with names of its own.
        layerwise.initialize_layerwise_reload(model)
        with mock.patch.object(updates, "expert_tensor", return_value=None):
            model.load_weights(pair for pair in weights if ".down_proj" not in pair[0])
        with pytest.raises(MoEEpConfigError, match="lacks w2_weight"):
            layerwise.finalize_layerwise_reload(model, config.model_config)
    guard_of(model).update.spellings.clear()  # So the model is asked in the midst of a reload.
    with mock.patch.object(inplace.logger, "warning") as warning:
        reload(iter(weights))
    assert not warning.called


def serve_and_reload(name, mode, bound=1e-2, **options):
    """Returns our line of the log. `mode` is one of vLLM's two ways to reload."""
    os.environ["VLLM_RELOAD_MODE"] = mode
    if mode == "auto":  # Which is the direct way, if it can be. A trainer gets weights in place.
        options["weight_transfer_config"] = WeightTransferConfig(backend="nccl")
    first, retrained = FOLDER / name / "first", FOLDER / name / "retrained"
    config = engine_config(first, **options)
    with running(config), mock.patch.object(logging.Logger, "info", autospec=True) as info:
        loader = get_model_loader(config.load_config)
        model = loader.load_model(config, config.model_config)
        assert_as_transformers(model, first.with_suffix(".plain"), bound)
        assert_refuses_misfits(config, model, FOLDER / name)
        if name == QWEN and "enable_expert_parallel" in options:
            if mode == "layerwise":
                with pytest.raises(MoEEpConfigError, match="are packed, so load_weights cannot"):
                    model.load_weights(loader.get_all_weights(config.model_config, model))
            assert_survives_bad_streams(config, loader, model)
            assert_as_transformers(model, first.with_suffix(".plain"), bound)
        if name in (QWEN, "mixtral.bf16") and "quantization" not in options:
            assert_takes_the_names_that_vllm_does(config, model, FOLDER / name)
        guard_of(model).update.familiar.clear()  # The sizes alone must admit a good checkpoint.
        guard_of(model).update.spellings.clear()
        addresses = addresses_in(model)
        config.model_config.model = str(retrained)  # As vLLM's `reload_weights` does.
        loader.reload_model(config, config.model_config, model)
        assert addresses_in(model) == addresses  # Graphs hold them.
        assert_as_transformers(model, retrained.with_suffix(".plain"), bound)
    (line,) = [call.args[-1] for call in info.call_args_list if "moe_ep" in call.args[0].name]
    return line


def main():
    for name in sorted(folder.name for folder in FOLDER.glob("*.*")):
        family, format = name.split(".")
        bound = 0.14 if "fp8" in format else 1e-2
        # vLLM's own loader of bf16 gpt-oss reloads nothing layer by layer.
        for mode, is_spread in ("auto", False), ("auto" if name == BF16_OSS else "layerwise", True):
            line = serve_and_reload(name, mode, bound, enable_expert_parallel=is_spread)
            count = 1 if family in ("deepseek", "kimi", "glm", "nemotron") else 2
            assert line.startswith(f"moe_ep serves {count} of {count} MoE layers; {count} with ")
            routes = family in ("qwen3", "deepseek", "kimi")
            assert f"it routes {count * routes}" in line, line
            is_packed = "4" in format or mode == "layerwise"
            how = "packed weights" if is_packed else "vLLM's weights in place"
            assert f"({format}) on {how}" in line, line
    for format, mode in ("tensor", "auto"), ("block", "layerwise"), ("channel", "auto"):
        online = {"quantization": "online", "quantization_config": {"moe": f"fp8_per_{format}"}}
        assert f"(fp8_{format}) on " in serve_and_reload(QWEN, mode, 0.14, **online)
    converted = {"additional_config": {"moe_ep": {"weight_format": "fp8_block"}}}
    assert "(fp8_block) on packed weights" in serve_and_reload(QWEN, "auto", 0.14, **converted)
    with pytest.raises(MoEEpConfigError, match="packing unquantised gpt-oss"):
        serve_and_reload(BF16_OSS, "auto", **converted)

    # Trainers start without weights, so the check of a reload has no first checkpoint to go by.
    for name in "gpt_oss.mxfp4", "kimi.int4", "nemotron.nvfp4":
        config = engine_config(FOLDER / name / "first", load_format="dummy")
        with running(config):
            model = get_model_loader(config.load_config).load_model(config, config.model_config)
            tensors = load_file(FOLDER / name / "first/model.safetensors")
            inplace.reload_weights_from_iterator(config, model, list(tensors.items()), True)
            assert_as_transformers(model, FOLDER / name / "first.plain", 1e-2)

    for slip, message in (
        ({"moe-ep": {}}, "nothing reads"),
        ({"moe_ep": {"spare_slots": "2"}}, "'2'"),
    ):
        with pytest.raises(MoEEpConfigError, match=message):
            serve_and_reload(QWEN, "layerwise", additional_config=slip)

    dense = {"hf_overrides": {"first_k_dense_replace": 2}, "load_format": "dummy"}
    with pytest.raises(MoEEpConfigError, match="without vLLM's RoutedExperts"):
        serve_and_reload("deepseek.fp8_block", "auto", **dense)
    passed()


main()
