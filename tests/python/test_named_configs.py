"""The named mega configs: their fields, their names, and what they refuse."""

from dataclasses import MISSING, fields, replace

import pytest
import torch

import moe_ep
from layer_problem import Problem
from moe_ep import BootstrapConfig, MegaConfig, MoEEpConfigError, MoEEpLayer, run_ranks

BF16, MXFP8 = moe_ep.Bf16CutedslMegaMoeConfig, moe_ep.Mxfp8CutedslMegaMoeConfig
NVFP4 = moe_ep.Nvfp4CutedslMegaMoeConfig
PULL, PUSH = moe_ep.Sm90PullFp8MegaMoeConfig, moe_ep.Sm90PushFp8MegaMoeConfig

C, R = "gate_up_clamp=None activation_clamp=None fast_math=True", "in_kernel_fc2_reduce=False"
B = "load_balance_mode=static"
CONFIGS = {
    "Sm100_Bf16_Bf16_Bf16_Cutedsl Bf16Cutedsl sm100_bf16_bf16_bf16_cutedsl bf16_cutedsl": (
        f"{C} {R} token_back_mode=epi_warps {B} knobs=None"
    ),
    "Sm100_Fp8_Fp4_Bf16_Deepgemm DeepGemm sm100_fp8_fp4_bf16_deepgemm deep_gemm_mega": (
        "activation_clamp=None fast_math=True"
    ),
    "Sm100_Mxfp8_Mxfp8_Bf16_Cutedsl Mxfp8Cutedsl sm100_mxfp8_mxfp8_bf16_cutedsl mxfp8_cutedsl": (
        f"kind=mxfp8_e4m3 {C} {R} token_back_by_dispatch=False knobs=None"
    ),
    "Sm100_Nvfp4_Nvfp4_Bf16_Cutedsl Nvfp4Cutedsl sm100_nvfp4_nvfp4_bf16_cutedsl nvfp4_cutedsl": (
        f"{C} apply_topk_in_fc1=True {R} combine_dtype=bf16 input_norm_const=1.0 fc1_alpha=None "
        "fc2_alpha=None fc1_norm_const=None knobs=None"
    ),
    "Sm90_Fp8_Fp8_Bf16_PullCutedsl Sm90PullFp8 sm90_fp8_fp8_bf16_pull_cutedsl sm90_pull_fp8": (
        "kind=fp8_e4m3 fp8_scale_mode=per_tensor fp8_accum_mode=1xacc swap_ab=False "
        f"mma_tiler_mnk=None {B} {C} {R} token_back_by_dispatch=False "
        "fc1_activation_dequant_scale=1.0 fc2_activation_dequant_scale=1.0"
    ),
    "Sm90_Fp8_Fp8_Bf16_PushCuda Sm90PushFp8 sm90_fp8_fp8_bf16_push_cuda sm90_push_fp8": (
        "capacity_factor=1.0 dedup_dispatch=True grouped_combine=True fuse_fc1_epilogue=False "
        "payload_dtype=fp8 combine_dtype=fp8 allow_unverified_p2p=False init_timeout_s=600.0"
    ),
}


@pytest.fixture(scope="module")
def problem():
    return Problem("cpu", experts=4)


def build(problem, config, bootstrap=None, quantize_input=True, **options):
    bootstrap = bootstrap or BootstrapConfig(1, 0)
    weights = problem.shard(bootstrap.rank, bootstrap.world_size)
    backend = MegaConfig(config(problem.intermediate, problem.top_k, **options), quantize_input)
    return MoEEpLayer(bootstrap, problem.fleet(), weights, backend=backend)


@pytest.mark.parametrize("names", CONFIGS)
def test_fields_and_old_names(problem, names):
    new_class, old_class, name, old_name = names.split()
    config = getattr(moe_ep, f"{new_class}_MegaMoeConfig")
    assert getattr(moe_ep, f"{old_class}MegaMoeConfig") is config
    positional = [f for f in fields(config) if not f.kw_only]
    found = [f.name if f.default is MISSING else f"{f.name}={f.default}" for f in positional]
    assert found == f"intermediate_size top_k kernel_name={name} {CONFIGS[names]}".split()
    with pytest.warns(DeprecationWarning, match=name) as caught:
        build(problem, config, kernel_name=old_name).warmup()
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (BF16, {"gate_up_clamp": 1, "activation_clamp": 2}, "synonyms"),
        (BF16, {"token_back_mode": "x"}, "token_back_mode is 'x'.*epi_warps"),
        (BF16, {"knobs": {"patch_blocks": 0}}, "patch_blocks is 0"),
        (BF16, {"quantize_input": False}, "quantize_input is False"),
        (MXFP8, {"kind": "fp8_e4m3"}, "kind is 'fp8_e4m3'.*mxfp8_e4m3"),
        (NVFP4, {"in_kernel_fc2_reduce": True, "combine_dtype": "nvfp4"}, "in_kernel_fc2_reduce"),
        (NVFP4, {"input_norm_const": 0.0}, "input_norm_const is 0"),
        (NVFP4, {"fc1_alpha": torch.ones(3)}, r"fc1_alpha is float32 \[3\].*\[4\]"),
        (NVFP4, {"fc2_alpha": torch.full([4], torch.nan)}, r"fc2_alpha\[0\] is nan"),
        (NVFP4, {"fc1_norm_const": torch.tensor([1, 1, -1.0, 1])}, r"fc1_norm_const\[2\] is -1"),
        (PULL, {"kind": "fp8_e5m2", "fp8_scale_mode": "blockwise"}, "always e4m3"),
        (PULL, {"fc2_activation_dequant_scale": "1"}, "fc2_activation_dequant_scale is '1'"),
        (PUSH, {"capacity_factor": 1.5}, "capacity_factor is 1.5"),
        (PUSH, {"combine_dtype": "bf16"}, "grouped_combine is True"),
        (PUSH, {"quantize_input": False}, "quantize_input is False"),
    ],
)
def test_bad_options(problem, config, options, message):
    with pytest.raises(MoEEpConfigError, match=message):
        build(problem, config, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": None}, "scales is missing"),
        ({"scales": torch.zeros(4, 15).to(torch.float8_e4m3fn)}, r"scales has shape \[4, 15\].*16"),
        ({"scales": torch.zeros(3, 16).to(torch.float8_e4m3fn)}, "scales has 3 rows"),
        ({"scales": torch.zeros(4, 16)}, "scales has dtype float32.*float8_e4m3fn"),
        ({"hidden_states": torch.zeros(4, 256).byte()}, r"hidden_states has shape.*128"),
        ({"hidden_states": torch.zeros(4, 128).bfloat16()}, "hidden_states has dtype.*uint8"),
        ({"fc1_alpha": torch.ones(4).double()}, "fc1_alpha is float64"),
    ],
)
def test_bad_prequantised_input(problem, change, message):
    layer = build(problem, NVFP4, quantize_input=False)
    scales = torch.zeros(4, 16).to(torch.float8_e4m3fn)
    t = replace(problem.batch(4), hidden_states=torch.ones(4, 128).byte(), scales=scales)
    with pytest.raises(MoEEpConfigError, match=message):
        layer(replace(t, **change))
    with pytest.raises(MoEEpConfigError, match="pre-quantised batch"):
        layer.warmup()
    assert not layer(t).any()


def test_tuning_fields_change_nothing(problem):
    t = problem.batch(8)
    tuned = build(problem, MXFP8, fast_math=False, in_kernel_fc2_reduce=True, knobs={"x": 1})
    assert torch.equal(tuned(t), build(problem, MXFP8)(t))
    assert "Activations are rounded to mxfp8_e4m3, carried in bf16." in tuned.describe()["notes"]


def test_ranks_must_share_fixed_scales(problem):
    def work(bootstrap):
        build(problem, PULL, bootstrap, fc1_activation_dequant_scale=1.0 + bootstrap.rank)

    with pytest.raises(MoEEpConfigError, match="fc1_activation_dequant_scale is 1 on rank 0; 2"):
        run_ranks(work, 2, "cpu")
