"""The README's examples, run as written. Small models lie in folders named like the real ones."""

import re
from pathlib import Path

import pytest
import torch

from manual import ROOT, examples, run_two_ranks_on_the_cpu
from saved_models import save_model

IN_TRANSFORMERS, OWN_CODE = examples("../README.md", "Use it")

KEEP = """
torch.save([each.cpu() for each in (y, x, topk_ids, topk_weights)], f"rank{rank}.pt")
print(f"rank {rank} passed\\n", end="")
"""


def assert_as_the_model_computes(stock, ranks):
    stock.set_experts_implementation("eager")
    experts = stock.double().model.layers[1].mlp.experts
    for rank in range(ranks):
        y, x, *routing = torch.load(f"rank{rank}.pt", weights_only=True)
        expected = experts(x.double(), *routing)
        assert (y - expected).norm() < 1e-2 * expected.norm()


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda example, family: save_model(family, re.search(r'"([\w-]+/[\w.-]+)"', example)[1])


def test_the_example_alone(stand_in, monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    stock, names = stand_in(OWN_CODE, "gpt_oss"), {}  # Its activation is not the usual one.
    exec(OWN_CODE + KEEP, names)
    assert names["y"].device.type == device
    assert_as_the_model_computes(stock, 1)


def test_the_example_under_torchrun(stand_in):
    stock = stand_in(OWN_CODE, "qwen3_moe")
    Path("example.py").write_text(OWN_CODE + KEEP)
    run_two_ranks_on_the_cpu("example.py")
    assert_as_the_model_computes(stock, 2)


def test_the_transformers_line(stand_in):
    stock, names = stand_in(IN_TRANSFORMERS, "qwen3_moe"), {}
    exec(IN_TRANSFORMERS, names)
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        found, expected = (model(tokens).logits.float() for model in (names["model"], stock))
    assert names["model"].config._experts_implementation == "moe_ep"
    assert (found - expected).norm() < 3e-2 * expected.norm()


def test_the_vllm_command_is_that_of_the_manual():
    (command,) = re.findall(r"^MOE_EP_VLLM.*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / "docs" / "serving.md").read_text()
