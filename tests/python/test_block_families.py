"""load_block computes what each family's own block does in float32, or refuses it by name."""

import pytest
import torch

import test_families
from moe_ep import MoEEpConfigError, MoEEpRoutingError, load_block, run_ranks
from saved_blocks import VOCABULARY, assert_close, own_result, save_block, tokens

REFUSED = test_families.REFUSED | {
    "axk1": "'axk1' normalises the result",
    "diffusion_gemma": "'diffusion_gemma' gives its router and its experts different inputs",
    "gemma4": "'gemma4' gives its router and its experts different inputs",
    "inkling": "'inkling_mm_model' normalises its shared experts' weights",
    "longcat_flash": "'longcat_flash' also routes to experts that return their input",
    "phimoe": "'phimoe' routes by SparseMixer",
    "vitpose_backbone": "the router of model_type 'vitpose_backbone' is not known",
    "zaya": "'zaya' has a router that carries state",
}
MATCHED = [family for family in test_families.FAMILIES if family not in REFUSED]
HASHED = {"mlp_layer_types": ["hash_moe"] * test_families.LAYERS, "vocab_size": VOCABULARY}
LATENT = {"moe_latent_size": 32}


def assert_matches(folder, layer, own, ranks, device="cpu", x=None):
    x = tokens(3, 11) if x is None else x
    shares = x.to(device).flatten(0, 1).tensor_split(ranks)

    def rank(bootstrap):
        block = load_block(folder, layer, bootstrap, max_tokens_per_rank=128, timeout_s=30.0)
        y = block(shares[bootstrap.rank])
        block.check()
        return y, block

    results, blocks = zip(*run_ranks(rank, ranks, device), strict=True)
    for block in blocks:
        block.destroy()
    assert results[0].device.type == device
    assert_close(torch.cat(results).view(x.shape), own_result(own, x))


@pytest.mark.parametrize("family", MATCHED)
def test_family(tmp_path, family):
    for ranks, original_format in ((1, False), (3, True)):
        assert_matches(tmp_path, *save_block(family, tmp_path, original_format), ranks)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [("deepseek_v3", {}), ("qwen3_5_moe", {}), ("gpt_oss", {}), ("nemotron_h", LATENT)],
)
def test_family_on_the_gpu(tmp_path, family, settings):
    saved = save_block(family, tmp_path, **settings)
    for ranks in (1, 3):
        assert_matches(tmp_path, *saved, ranks, "cuda")


@pytest.mark.parametrize("family", REFUSED)
def test_refused_family(tmp_path, family):
    assert family in test_families.FAMILIES
    test_families.default_config(family).save_pretrained(tmp_path)
    with pytest.raises(MoEEpConfigError, match=REFUSED[family]):
        load_block(tmp_path, 0, device="cpu")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("cohere2_moe", {"norm_topk_prob": False, "num_shared_experts": 2}),
        (
            "cohere2_moe",
            {
                "expert_selection_fn": "sigmoid",
                "num_shared_experts": 1,
                "shared_expert_combination_strategy": "sum",
            },
        ),
        ("deepseek_v2", {"topk_method": "greedy", "mlp_bias": True}),
        ("deepseek_v3", {"norm_topk_prob": False, "n_shared_experts": 2}),
        ("deepseek_v4", {"scoring_func": "sigmoid", "swiglu_limit": 1.0}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
        ("glm5_next", {"swiglu_limit": 1.0}),
        ("hy_v4", {"swiglu_limit": 1.0}),
        ("kimi_linear", {"moe_renormalize": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("nemotron_h", LATENT),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
)
def test_settings_count_where_the_family_reads_them(tmp_path, family, settings):
    assert_matches(tmp_path, *save_block(family, tmp_path, **settings), 1)


def test_experts_that_are_looked_up_by_token(tmp_path, device):
    layer, own = save_block("deepseek_v4", tmp_path, **HASHED)
    block = load_block(tmp_path, layer, max_tokens_per_rank=64, device=device)
    x, input_ids = tokens(2, 25).to(device), torch.arange(VOCABULARY).view(2, 25)
    assert_close(block(x, input_ids.to(device)), own_result(own, x, input_ids))
    with pytest.raises(MoEEpConfigError, match="input_ids is None"):
        block(x)
    for shift in (-1, 7):
        with pytest.raises(MoEEpRoutingError):
            block(x, input_ids.to(device) + shift)
            block.check()
