"""The vLLM plug-in, on vLLM's own MoE classes. vLLM is heavy, and no dependency of the tests."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from engine_checkpoints import save_checkpoints, wrap_as_kimi
from manual import ROOT, run_two_ranks_on_the_cpu
from moe_ep import MoEEpConfigError
from moe_ep.integrations.vllm import register

# Each in a format in which it is published. A name ends in ours for that.
MODELS = {
    "qwen3.bf16": ("qwen3_moe", None),
    "qwen3.fp8_block": ("qwen3_moe", "block FP8"),
    "deepseek.fp8_block": ("deepseek_v3", "block FP8"),
    "kimi.int4": ("deepseek_v3", "compressed INT4"),
    "gpt_oss.mxfp4": ("gpt_oss", "MXFP4"),
    "gpt_oss.bf16": ("gpt_oss", None),
    "glm.fp8_channel": ("glm4_moe", "compressed channel FP8"),
    "llama4.bf16": ("llama4_text", None),
    "nemotron.nvfp4": ("nemotron_h", "modelopt NVFP4"),
    "mixtral.bf16": ("mixtral", None),
}


def test_vllm_is_left_alone_unless_asked(monkeypatch):
    monkeypatch.delenv("MOE_EP_VLLM", raising=False)
    register()
    assert "moe_ep.integrations.vllm.hooks" not in sys.modules
    monkeypatch.setenv("MOE_EP_VLLM", "yes")
    with pytest.raises(MoEEpConfigError, match="MOE_EP_VLLM is 'yes'; set it to 1"):
        register()


def test_another_release_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("MOE_EP_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.34.1"))
    with pytest.raises(MoEEpConfigError, match=r"vLLM is 0.34.1, and .* supports 0.35"):
        register()


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM; `make test-vllm` installs it")
    monkeypatch.setenv("MOE_EP_VLLM", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.mark.parametrize("sizes", ["2 1", "1 2"], ids=["tensor parallel", "data parallel"])
def test_moe_layers_against_the_reference(plug_in, sizes):
    run_two_ranks_on_the_cpu(ROOT / "tests/python/vllm_rank.py", *sizes.split())


@pytest.mark.parametrize("sizes", ["2 1", "1 2"], ids=["tensor parallel", "data parallel"])
def test_whole_blocks_as_in_transformers(plug_in, tmp_path, sizes):
    narrow = {"moe_intermediate_size": 256, "routed_scaling_factor": 2.5}
    save_checkpoints(tmp_path / "qwen3", "qwen3_moe")
    save_checkpoints(tmp_path / "deepseek", "deepseek_v3", n_shared_experts=2, **narrow)
    save_checkpoints(tmp_path / "fp8", "deepseek_v3", "block FP8", shared_too=True, **narrow)
    save_checkpoints(tmp_path / "mixed", "deepseek_v3", "block FP8", **narrow)
    widths = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    save_checkpoints(tmp_path / "gated", "qwen3_next", **widths)
    run_two_ranks_on_the_cpu(ROOT / "tests/python/vllm_blocks_rank.py", tmp_path, *sizes.split())


def test_models_load_and_reload_as_in_transformers(plug_in, tmp_path):
    for name, (family, quantization) in MODELS.items():
        settings = {"moe_intermediate_size": 256} if quantization and family != "gpt_oss" else {}
        save_checkpoints(tmp_path / name, family, quantization, **settings)
    wrap_as_kimi(tmp_path / "kimi.int4")
    run_two_ranks_on_the_cpu(ROOT / "tests/python/vllm_models_rank.py", tmp_path)
