"""The SGLang plug-in, in SGLang's own runner and engine. SGLang is no dependency of the tests."""

import json
import multiprocessing
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from engine_checkpoints import (
    INTEGERS,
    QUANTIZATIONS,
    W4A4,
    edit_config,
    save_checkpoints,
)
from manual import ROOT
from moe_ep import have_nixl_ep
from moe_ep.integrations.sglang import register

# The errors of the experts, by the layer's promise for a token, and of the logits of a bf16 model.
BF16, FP8 = (2e-2, 4e-2), (0.14, 0.14)
PARALLEL = {
    "one rank": {},
    "tensor": {"tp_size": 2},
    "expert": {"tp_size": 2, "ep_size": 2},
    "tensor and expert": {"tp_size": 4, "ep_size": 2},
    "data and expert": {"tp_size": 2, "ep_size": 2, "attn_dp_size": 2},
    "dispatch": {"tp_size": 2, "moe_a2a_backend": "deepep"},
    "data and dispatch": {"tp_size": 2, "attn_dp_size": 2, "moe_a2a_backend": "deepep"},
}
IN_PLACE = "on SGLang's weights in place"
KEEP = {"keep_host_copy": True}


def test_sglang_is_left_alone_unless_asked(monkeypatch):
    monkeypatch.delenv("MOE_EP_SGLANG", raising=False)
    register()
    assert "moe_ep.integrations.sglang.hooks" not in sys.modules
    monkeypatch.setenv("MOE_EP_SGLANG", "yes")
    with pytest.raises(SystemExit, match="MOE_EP_SGLANG is 'yes'; set it to 1"):
        register()


def test_another_release_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("MOE_EP_SGLANG", "1")
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__="1.0.10"))
    with pytest.raises(SystemExit, match=r"SGLang is 1.0.10, and .* supports 1.0.1;"):
        register()


def run_rank(rank, name, folder, arguments):
    getattr(import_module("sglang_rank"), name)(rank, folder, **arguments)


@pytest.fixture
def needs_sglang(monkeypatch):
    if find_spec("sglang") is None:
        pytest.skip("needs SGLang; `make test-sglang` installs it")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/python"), prepend=os.pathsep)


@pytest.fixture
def on_ranks(needs_sglang, tmp_path):
    """Runs a function of sglang_rank.py, in forks of a process that has imported SGLang once."""
    multiprocessing.set_forkserver_preload(["sglang_rank"])

    def run(name, **arguments):
        torch.multiprocessing.start_processes(
            run_rank,
            (name, tmp_path, arguments),
            arguments.get("tp_size", 1),
            start_method="forkserver",
        )

    return run


@pytest.mark.parametrize("parallel", PARALLEL)
def test_each_kind_of_parallelism(on_ranks, tmp_path, parallel):
    save_checkpoints(tmp_path, "qwen3_moe", moe_intermediate_size=80)  # The ranks pad it.
    on_ranks("serve_and_update", says=f"(bf16) {IN_PLACE}", bounds=BF16, **PARALLEL[parallel])


@pytest.mark.skipif(not have_nixl_ep(), reason="needs NIXL")
def test_ranks_that_count_as_two_hosts(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    arguments = PARALLEL["data and dispatch"]
    on_ranks("serve_on_two_hosts", says="2 hosts meet by NIXL", bounds=BF16, **arguments)


@pytest.mark.parametrize("parallel", ["tensor", "expert", "dispatch"])
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "mixtral", "qwen2_moe"])
def test_families(on_ranks, tmp_path, family, parallel):
    save_checkpoints(tmp_path, family)
    on_ranks("serve_and_update", says=f"(bf16) {IN_PLACE}", bounds=BF16, **PARALLEL[parallel])


@pytest.mark.parametrize(
    ("family", "quantization", "taken"),
    [("qwen3_moe", None, set()), ("deepseek_v3", "block FP8", {"stacked, with _scale"})],
)
def test_names_that_sglang_would_skip_are_refused(on_ranks, tmp_path, family, quantization, taken):
    save_checkpoints(tmp_path, family, quantization, moe_intermediate_size=256)
    on_ranks("update_under_other_names", taken=taken, **PARALLEL["expert"])


# SGLang's loader of bf16 gpt-oss has no expert parallelism.
@pytest.mark.parametrize(
    ("quantization", "parallel"), [(None, "tensor"), ("MXFP4", "tensor"), ("MXFP4", "expert")]
)
def test_gpt_oss(on_ranks, tmp_path, quantization, parallel):
    save_checkpoints(tmp_path, "gpt_oss", quantization)
    says = "(mxfp4) on packed" if quantization else f"(bf16) {IN_PLACE}"
    arguments = {"attention_backend": "triton", "options": KEEP, **PARALLEL[parallel]}
    on_ranks("serve_and_update", says=says, bounds=BF16, **arguments)


@pytest.mark.parametrize("parallel", ["tensor", "data and dispatch"])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_quantised_checkpoints(on_ranks, tmp_path, quantization, parallel):
    save_checkpoints(tmp_path, "qwen3_moe", quantization, moe_intermediate_size=384)
    format = QUANTIZATIONS[quantization][0]
    how, bounds = (IN_PLACE, FP8) if "fp8" in format else ("on packed weights", BF16)
    says = f"({format}) {how}"
    on_ranks("serve_and_update", says=says, bounds=bounds, options=KEEP, **PARALLEL[parallel])


# Under tensor parallelism, a rank's 192 channels end inside a group of 128.
@pytest.mark.parametrize("parallel", ["tensor", "data and dispatch"])
@pytest.mark.parametrize(
    ("quantization", "flag"),
    [
        *((name, "w8a8_int8" if name == "W8A8" else None) for name in INTEGERS),
        ("GPTQ", "moe_wna16"),
        ("GPTQ INT8", "moe_wna16"),
    ],
)
def test_integer_checkpoints(on_ranks, tmp_path, quantization, flag, parallel):
    save_checkpoints(tmp_path, "qwen3_moe", quantization, moe_intermediate_size=384)
    bits, *_, config = INTEGERS[quantization]
    loader = {"awq": "AWQ", "gptq": "GPTQ"}.get(config["quant_method"], "")
    if loader:
        edit_config(tmp_path / "first", dtype="float16")  # As most of them are.
    if flag == "moe_wna16" or (quantization, parallel) == ("AWQ", "tensor"):
        loader = "MoeWNA16"
    arguments = {"quantization": flag, "loader": loader, "options": KEEP, **PARALLEL[parallel]}
    on_ranks("serve_and_update", says=f"(int{bits}) on packed", bounds=BF16, **arguments)


@pytest.mark.parametrize("quantization", ["GPTQ", "compressed INT4 with zero points"])
def test_a_rank_may_be_left_without_a_group(on_ranks, tmp_path, quantization):
    save_checkpoints(tmp_path, "qwen3_moe", quantization, moe_intermediate_size=384)
    on_ranks("serve_and_update", says="(int4) on packed", bounds=BF16, options=KEEP, tp_size=4)


@pytest.mark.parametrize(("family", "quantization"), [("glm4_moe", "AWQ"), ("mixtral", "GPTQ")])
def test_integers_in_other_models(on_ranks, tmp_path, family, quantization):
    save_checkpoints(
        tmp_path, family, quantization, moe_intermediate_size=256, intermediate_size=256
    )
    arguments = {"options": KEEP, **PARALLEL["expert"]}
    on_ranks("serve_and_update", says="(int4) on packed", bounds=BF16, **arguments)


@pytest.mark.parametrize("parallel", ["tensor", "data and dispatch"])
def test_mxfp8(on_ranks, tmp_path, parallel):
    save_checkpoints(tmp_path, "qwen3_moe", "MXFP8", moe_intermediate_size=160)
    # With this flag, SGLang would pick a runner of its own.
    arguments = {"quantization": "mxfp8", "options": KEEP, **PARALLEL[parallel]}
    on_ranks("serve_and_update", says="(mxfp8) on packed", bounds=FP8, **arguments)


def test_fp8_in_place_takes_float16_tokens(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe", "block FP8", moe_intermediate_size=256)
    on_ranks("serve_and_update", says=IN_PLACE, bounds=FP8, dtype="float16", tp_size=2)


_INT8 = INTEGERS["compressed INT8"][-1]["config_groups"]["group_0"]
_ASYMMETRIC = {"config_groups": {"g": _INT8 | {"weights": _INT8["weights"] | {"symmetric": False}}}}


@pytest.mark.parametrize(
    ("quantization", "config", "arguments", "reason"),
    [
        ("AWQ", {}, {"quantization": "awq", "dtype": "float16"}, "leave --quantization out"),
        ("AWQ", {"group_size": -1}, {}, "cannot load a group_size of -1"),
        ("AWQ by 32", {}, {"tp_size": 4}, "width on a rank, 48, is no multiple of 32"),
        ("GPTQ", {"desc_act": True}, {}, "reordered, with desc_act=true"),
        ("GPTQ", {"sym": False}, {"quantization": "moe_wna16"}, "not symmetric"),
        ("GPTQ", {"dynamic": {"-:.*1.mlp.experts.*": {}}}, {}, r"layers\.1\..* sets it apart"),
        ("GPTQ", {"dynamic": {"+:.*down_proj": {"bits": 8}}}, {}, "sets it apart"),
        ("GPTQ INT8", {"group_size": 32}, {}, "its INT8 groups are of 32"),
        ("MXFP4 by expert", {}, {}, "SGLang has not loaded this model's MXFP4 experts"),
        ("compressed INT8", _ASYMMETRIC, {}, "asymmetric INT8"),
        ("MXFP8", {}, {"enable_eplb": True, **PARALLEL["expert"]}, "eplb with mxfp8 weights"),
        (None, {}, {"quantization": "mxfp8"}, "MXFP8 needs a quantised checkpoint"),
        (None, {}, {"quantization": "fp8", "dtype": "float16"}, "pass --dtype bfloat16"),
    ],
)
def test_quantisations_that_stop_the_start(
    on_ranks, tmp_path, quantization, config, arguments, reason
):
    width = 192 if quantization == "AWQ by 32" else 256
    save_checkpoints(tmp_path, "qwen3_moe", quantization, moe_intermediate_size=width)
    if config:
        saved = json.loads((tmp_path / "first/config.json").read_text())["quantization_config"]
        edit_config(tmp_path / "first", quantization_config=saved | config)
    on_ranks("refuse", reason=reason, **arguments)


@pytest.mark.parametrize(
    ("family", "fuses_shared"),
    [("deepseek_v3", False), ("deepseek_v3", True), ("glm4_moe", False), ("nemotron_h", False)],
)
def test_routed_scaling_as_on_a_gpu(on_ranks, tmp_path, family, fuses_shared):
    save_checkpoints(tmp_path, family)
    arguments = {"disable_radix_cache": True, "enforce_shared_experts_fusion": fuses_shared}
    on_ranks("scale_as_on_a_gpu", **arguments)


def test_sglang_routes_if_asked(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "deepseek_v3")
    on_ranks("serve_and_update", says="it routes 0", bounds=BF16, options={"fuse_block": False})


@pytest.mark.parametrize("parallel", ["tensor", "expert", "dispatch"])
def test_shared_experts_fused_among_the_routed_ones(on_ranks, tmp_path, parallel):
    save_checkpoints(tmp_path, "deepseek_v3")
    arguments = {"enforce_shared_experts_fusion": True, **PARALLEL[parallel]}
    on_ranks("serve_fused_shared_experts", bound=BF16[1], **arguments)


def test_nvfp4_with_quantised_activations(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe", "compressed NVFP4")
    edit_config(tmp_path / "first", quantization_config=W4A4)
    on_ranks("serve_nvfp4_as_on_blackwell", says="(nvfp4) on packed", bounds=BF16, options=KEEP)


def test_a_rank_may_be_left_without_a_block_of_fp8(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe", "block FP8", moe_intermediate_size=384)
    on_ranks("serve_and_update", says=f"(fp8_block) {IN_PLACE}", bounds=FP8, tp_size=4)


def test_the_formulas_of_other_families(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    on_ranks("compute_each_formula", bound=BF16[0])


def test_deterministic_inference_makes_layers_batch_invariant(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    on_ranks("ask_for_determinism")


def test_converted_weights_take_updates_through_the_host(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe", moe_intermediate_size=256)
    options = {"weight_format": "fp8_block", **KEEP}
    on_ranks("serve_and_update", says="(fp8_block) on packed", bounds=FP8, options=options)


def test_a_long_batch_is_split_where_tokens_do_not_travel(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    on_ranks("serve_and_update", says=IN_PLACE, bounds=BF16, options={"max_tokens_per_rank": 7})


def test_eplb_gets_its_counts_without_deepep(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    on_ranks("count_routes", **PARALLEL["dispatch"])


def test_graphs_need_no_buffer_of_deepep(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    on_ranks("switch_graphs")


def test_a_recorded_error_is_raised_before_any_answer(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    on_ranks("fail_a_step")


def test_freed_weights_refuse_updates(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe", "compressed INT4")
    on_ranks("refuse_updates", remedy='{"keep_host_copy": true}', bound=BF16[0])


def test_weights_quantised_at_the_start_refuse_updates(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe", moe_intermediate_size=256)
    on_ranks("quantize_at_the_start", bound=FP8[0])


@pytest.mark.parametrize(
    ("arguments", "config", "reason"),
    [
        ({"moe_runner_backend": "deep_gemm"}, {}, "--moe-runner-backend deep_gemm is not"),
        ({"moe_a2a_backend": "mooncake"}, {}, "--moe-a2a-backend mooncake is not"),
        ({"moe_a2a_backend": "deepep", "chunked_prefill_size": -1}, {}, "without chunked prefill"),
        ({"dtype": "float16"}, {}, "experts: its weights are torch.float16, so pass --dtype"),
        ({"dtype": "float32"}, {}, "layers.0.mlp.experts: its dtype is torch.float32"),
        ({"enable_single_batch_overlap": True}, {}, "--enable-single-batch-overlap is not"),
        (
            {
                "options": {"weight_format": "int4", **KEEP},
                "enable_eplb": True,
                **PARALLEL["expert"],
            },
            {},
            "--enable-eplb with keep_host_copy",
        ),
    ],
)
def test_what_cannot_be_served_stops_the_start(on_ranks, tmp_path, arguments, config, reason):
    save_checkpoints(tmp_path, "qwen3_moe")
    edit_config(tmp_path / "first", **config)
    on_ranks("refuse", reason=reason, **arguments)


def test_layers_that_their_model_sums_are_refused(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "qwen3_moe")
    on_ranks("refuse_other_uses")


def test_an_unknown_activation_stops_the_start(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "gpt_oss")
    edit_config(tmp_path / "first", hidden_act_alpha=1.5)
    on_ranks("refuse", reason="its activation, .* gemm1_alpha=1.5", attention_backend="triton")


def test_a_model_with_experts_of_its_own_stops_the_start(on_ranks, tmp_path):
    save_checkpoints(tmp_path, "glm4_moe")
    edit_config(tmp_path / "first", architectures=["DeepseekForCausalLM"], moe_layer_freq=1)
    on_ranks("refuse", reason="without SGLang's FusedMoE", load_format="dummy")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("{timeout_s: 1}", "MOE_EP_SGLANG_OPTIONS is '{timeout_s: 1}'; pass JSON"),
        ('{"timeout": 1}', "no option 'timeout'; did you mean 'timeout_s'"),
        ('{"top_k": 1}', "top_k is not an option of the plug-in, since the model decides it"),
        ('{"keep_host_copy": "no"}', "keep_host_copy is 'no'; pass true or false"),
        ('{"max_tokens_per_rank": 0}', "max_tokens_per_rank is 0; pass a positive"),
    ],
)
def test_bad_options_stop_the_launcher(on_ranks, options, reason):
    on_ranks("refuse_options", options=options, reason=reason)


def test_the_engine(needs_sglang, tmp_path, monkeypatch):
    """SGLang finds the plug-in by the entry point that pyproject.toml declares."""
    import tomllib  # SGLang needs Python 3.11 too.

    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    ((name, target),) = points["sglang.srt.plugins"].items()
    (metadata := tmp_path / "checkout-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: checkout\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{name} = {target}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    save_checkpoints(tmp_path, "qwen3_moe")
    command = [sys.executable, ROOT / "tests/python/sglang_engine.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "moe_ep serves 2 of 2 MoE layers" in done.stderr
    assert "rebalance end" in done.stderr
