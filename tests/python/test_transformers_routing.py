"""In the blocks that we know, our router takes the place of transformers'."""

import copy
import re
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_ep.integrations.gate import GateRouter
from moe_ep.integrations.transformers.routing import RULES, adopt_router
from saved_blocks import assert_close, own_result, save_block, tokens
from served_models import load, prompts

MODELS = Path(find_spec("transformers").origin).parent / "models"
ROUTERS = {
    name: path.parent.name
    for path in sorted(MODELS.glob("*/modeling_*.py"))
    for name in re.findall(r"^class (\w+Router)\(", path.read_text(), re.MULTILINE)
    if name in RULES
}


@pytest.fixture
def launches():
    with (
        torch.no_grad(),
        mock.patch.object(GateRouter, "launch", autospec=True, side_effect=GateRouter.launch) as m,
    ):
        yield m


def test_each_known_router_exists():
    assert ROUTERS.keys() == RULES.keys()


@pytest.mark.parametrize("family", sorted(set(ROUTERS.values())))
def test_a_block_gives_its_own_result_in_float32(family, tmp_path, launches):
    _, own = save_block(family, tmp_path)
    block = copy.deepcopy(own).bfloat16()
    block.experts.config._experts_implementation_internal = "moe_ep"
    adopt_router(block, block.experts.config)
    for x in tokens(1, 5), tokens(3, 11):
        y = block(x)
        assert_close(y[0] if isinstance(y, tuple) else y, own_result(own, x), 1.5e-2)
    assert launches.call_count == 2


def test_the_models_router_keeps_its_other_uses(device, launches):
    model, (prompt, _) = load("qwen3_moe", device, "moe_ep"), prompts(device)
    logits = model(prompt).logits
    recorded = model(prompt, output_router_logits=True)
    assert torch.equal(recorded.logits, logits) and launches.call_count == 4
    assert [each.shape for each in recorded.router_logits] == [(48, 8)] * 2
    gate = model.model.layers[0].mlp.gate
    x = torch.ones(3, gate.hidden_dim, dtype=torch.bfloat16, device=device)
    assert torch.equal(gate(x)[0], torch.nn.functional.linear(x, gate.weight))
    model.config.moe_ep_fuse_block = False
    model(prompt)
    model.config.moe_ep_fuse_block = True
    model.set_experts_implementation("eager")
    model(prompt)
    assert launches.call_count == 4


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_write_to_the_router_counts_at_once(device, family, launches):
    block, stock = (load(family, device, name).model.layers[1].mlp for name in ("moe_ep", "eager"))
    torch.manual_seed(0)
    x = torch.randn(1, 9, 160).to(device, torch.bfloat16)
    run = lambda: block(x)  # noqa: E731
    run()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = run()
        run = lambda: graph.replay() or captured  # noqa: E731
    for key, tensor in stock.state_dict().items():
        if key.startswith(("gate.", "router.")):
            block.state_dict()[key].copy_(tensor.normal_(0, 0.1))
    y = run()
    assert_close(y[0] if isinstance(y, tuple) else y, own_result(stock.float().cpu(), x), 1.5e-2)
    assert launches.call_count == 2
