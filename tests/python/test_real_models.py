"""The layer on 4 ranks against the model's own MoE block in transformers, on real text.

MOE_EP_TEST_MODEL names a trained model to run too, as a folder or a hub id.
"""

import os

import pytest
import torch

from moe_ep import (
    AutoMegaMoeConfig,
    FleetParams,
    MegaConfig,
    MoEEpLayer,
    MoEEpTensors,
    load_experts,
    run_ranks,
)
from saved_models import MOE_LAYER, save_model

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
        model(token_ids)
        hidden = seen["hidden"].bfloat16().float()
        output = block(hidden)
        if hasattr(block, "shared_experts"):
            output = output - block.shared_experts(hidden)
    x, ids, weights = seen["routed"]
    return (x.bfloat16(), ids, weights.float()), output.flatten(0, -2)


def assert_agrees(name, model, layer, token_ids, device):
    inputs, expected = run_own_block(model, layer, token_ids)
    tokens, top_k = inputs[1].shape
    shares = [[part.to(device) for part in tensor.tensor_split(RANKS)] for tensor in inputs]
    packs = [load_experts(name, layer, rank, RANKS, device) for rank in range(RANKS)]
    local_experts, hidden, intermediate = packs[0].w2.shape

    def rank(bootstrap):
        moe = MoEEpLayer(
            bootstrap,
            FleetParams(local_experts * RANKS, tokens, hidden),
            packs[bootstrap.rank],
            backend=MegaConfig(AutoMegaMoeConfig(intermediate, top_k)),
        )
        output = moe.forward(MoEEpTensors(*(share[bootstrap.rank] for share in shares)))
        moe.check()
        moe.destroy()
        return output

    error = torch.cat(run_ranks(rank, RANKS, device)).cpu().float() - expected
    assert error.norm() / expected.norm() < 1e-2
    assert (error.norm(dim=1) / expected.norm(dim=1)).max() < 2e-2


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "granitemoe"])
def test_randomly_initialised_model(tmp_path, family, device):
    model = save_model(family, tmp_path, max_shard_size="500KB").float().eval()
    assert_agrees(tmp_path, model, MOE_LAYER, torch.tensor([list(TEXT.encode())]), device)


@pytest.mark.skipif("MOE_EP_TEST_MODEL" not in os.environ, reason="MOE_EP_TEST_MODEL is not set")
def test_trained_model(device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = os.environ["MOE_EP_TEST_MODEL"]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    token_ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    assert_agrees(name, model, len(model.model.layers) // 2, token_ids, device)
