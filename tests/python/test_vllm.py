"""The vLLM plug-in, on vLLM's own MoE classes. vLLM is heavy, and no dependency of the tests."""

import sys
from importlib.util import find_spec

import pytest

from manual import ROOT, run_two_ranks_on_the_cpu
from moe_ep import MoEEpConfigError
from moe_ep.integrations.vllm import register


def test_vllm_is_left_alone_unless_asked(monkeypatch):
    monkeypatch.delenv("MOE_EP_VLLM", raising=False)
    register()
    assert "moe_ep.integrations.vllm_experts" not in sys.modules
    monkeypatch.setenv("MOE_EP_VLLM", "yes")
    with pytest.raises(MoEEpConfigError, match="MOE_EP_VLLM is 'yes'; set it to 1"):
        register()


@pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")
@pytest.mark.parametrize("sizes", ["2 1", "1 2"], ids=["tensor parallel", "data parallel"])
def test_moe_layers_against_the_reference(monkeypatch, sizes):
    monkeypatch.setenv("MOE_EP_VLLM", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    run_two_ranks_on_the_cpu(ROOT / "tests/python/vllm_rank.py", "cpu", *sizes.split())
