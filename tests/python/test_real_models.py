"""The layer on 4 ranks against the model's own MoE block in transformers, on real text.

MOE_EP_TEST_MODEL names a trained model to run too, as a folder or a hub id.
"""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ep import (
    BootstrapConfig,
    MegaConfig,
    MoEEpLayer,
    MoEEpTensors,
    load_experts,
    load_model_config,
    run_ranks,
)
from saved_models import MOE_LAYER, save_model
from test_block_families import assert_matches

RANKS = 4
TEXT = (
    "A mixture-of-experts layer sends every token to a few of its many experts. When the experts "
    "are spread over several devices, the tokens must travel to them, and the results must come "
    "back to be weighted and summed. Rivers do much the same with rain, though far more slowly."
)


def run_own_block(model, layer, token_ids):
    """The block's input rounded to bf16, its routing, and what its routed experts add."""
    modules = dict(model.model.layers[layer].named_modules())
    block = modules[next(n for n in modules if n.endswith(".experts")).removesuffix(".experts")]
    seen = {}
    with (
        torch.no_grad(),
        block.register_forward_pre_hook(lambda _, inputs: seen.update(hidden=inputs[0])),
        block.experts.register_forward_pre_hook(lambda _, inputs: seen.update(routed=inputs)),
    ):
        model(token_ids, use_cache=False)
        hidden = seen["hidden"].bfloat16().float().view(1, token_ids.numel(), -1)
        output = block(hidden)
        output = (output[0] if isinstance(output, tuple) else output).view_as(hidden)
        for name in ("shared_experts", "shared_expert"):
            if hasattr(block, name):
                output = output - getattr(block, name)(hidden)
        if model.config.model_type == "llama4_text":  # Its experts get tokens already weighted.
            weights, ids = block.router(hidden[0])[0].topk(block.top_k)
        else:
            _, ids, weights = seen["routed"]
    return (hidden[0].bfloat16(), ids, weights.float()), output[0]


def assert_agrees(name, model, layer, token_ids, device):
    inputs, expected = run_own_block(model, layer, token_ids)
    shares = [[part.to(device) for part in tensor.tensor_split(RANKS)] for tensor in inputs]
    packs = [load_experts(name, layer, rank, RANKS, device) for rank in range(RANKS)]
    config = load_model_config(name)

    def rank(bootstrap):
        moe = MoEEpLayer(
            bootstrap,
            config.fleet_params(len(expected)),
            packs[bootstrap.rank],
            backend=MegaConfig(config.megakernel()),
        )
        output = moe.forward(MoEEpTensors(*(share[bootstrap.rank] for share in shares)))
        moe.check()
        moe.destroy()
        return output

    error = torch.cat(run_ranks(rank, RANKS, device)).cpu().float() - expected
    overall = error.norm() / expected.norm()
    worst_token = (error.norm(dim=1) / expected.norm(dim=1)).max()
    print(f"layer {layer}, {len(error)} tokens: error {overall:.2e}, worst token {worst_token:.2e}")
    assert overall < 1e-2
    assert worst_token < 2e-2


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "mixtral", "deepseek_v3", "granitemoe", "gpt_oss", "llama4_text", "nemotron_h"],
)
def test_randomly_initialised_model(tmp_path, family, device):
    model = save_model(family, tmp_path, max_shard_size="500KB").float().eval()
    assert_agrees(tmp_path, model, MOE_LAYER, torch.tensor([list(TEXT.encode())]), device)


def test_gpt_oss_in_mxfp4(tmp_path, device):
    """Stored as it ships, and decoded for the comparison by transformers."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = save_model("gpt_oss", tmp_path).float().eval()
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    assert load_experts(tmp_path, MOE_LAYER).format == "mxfp4"
    assert_agrees(tmp_path, model, MOE_LAYER, torch.tensor([list(TEXT.encode())]), device)


@pytest.mark.skipif("MOE_EP_TEST_MODEL" not in os.environ, reason="MOE_EP_TEST_MODEL is not set")
def test_trained_model(device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = os.environ["MOE_EP_TEST_MODEL"]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    token_ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    count = len(model.model.layers)
    for layer in (count // 2, count - 1):  # The first layers of some models are dense.
        assert_agrees(name, model, layer, token_ids, device)
        (x, *_), _ = run_own_block(model, layer, token_ids)
        modules = dict(model.model.layers[layer].named_modules())
        own = modules[next(n for n in modules if n.endswith(".experts")).removesuffix(".experts")]
        for ranks in (1, 3):
            assert_matches(name, layer, own.requires_grad_(False), ranks, device, x[None])


@pytest.mark.skipif("MOE_EP_TEST_MODEL" not in os.environ, reason="MOE_EP_TEST_MODEL is not set")
def test_trained_weights_fit_in_12_bits(device):
    name = os.environ["MOE_EP_TEST_MODEL"]
    config = load_model_config(name)
    backend = MegaConfig(config.megakernel(weight_format="bf16_12bit"))
    for number in (0, 1, 12):  # Decayed channels are commonest in the first layers.
        pack = load_experts(name, number, device=device)
        layer = MoEEpLayer(BootstrapConfig(1, 0), config.fleet_params(1), pack, backend=backend)
        assert layer.describe()["kernel"].endswith("bf16_12bit")
        held = layer.read_weights()
        assert torch.equal(held.w13, pack.w13.float().cpu())
        assert torch.equal(held.w2, pack.w2.float().cpu())
