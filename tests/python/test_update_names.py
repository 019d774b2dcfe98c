"""The engines' plug-ins refuse an update with a tensor that no expert would take."""

import re
from functools import partial

import pytest
import torch

from moe_ep import MoEEpConfigError
from moe_ep.checkpoint.layouts import Place
from moe_ep.integrations.rehearsal import loads
from moe_ep.integrations.updates import Stored, Update

BLOCK = "model.layers.0.mlp."
MATRIX, STACK = torch.ones(32, 32), torch.ones(2, 64, 32)
GOOD = [
    (f"{BLOCK}experts.{expert}.{matrix}_proj.weight", MATRIX)
    for expert in range(2)
    for matrix in ("gate", "up", "down")
]


class Model(torch.nn.Module):
    """Takes the names that match, in one of the two ways of the engines' models."""

    def __init__(self, pattern=r"\d\.(gate|up|down)_proj\.weight", has_loader=True):
        super().__init__()
        self.pattern, self.calls = re.escape(f"{BLOCK}experts.") + pattern, 0
        self.weight = torch.nn.Parameter(torch.zeros(32, 32), requires_grad=False)
        if has_loader:
            self.weight.weight_loader = torch.Tensor.copy_

    def load_weights(self, weights):
        self.calls += 1
        for name, given in weights:
            tensor = given.to(self.weight.device)
            if re.fullmatch(self.pattern, name):
                getattr(self.weight, "weight_loader", torch.Tensor.copy_)(self.weight, tensor)


def started_from(weights, model=None):
    model, stored = model or Model(), Stored(2, 32, 32, "bf16", frozenset({"weight"}))
    update = Update({Place(0): stored}, partial(loads, model, model.load_weights))
    list(update.learn(weights))
    return update


@pytest.mark.parametrize("first", [GOOD, []], ids=["checkpoint", "dummy"])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("experts.1.up_proj.wieght", MATRIX),
        ("experts.1.up_proj_weight", MATRIX),
        ("experts.01.up_proj.weight", MATRIX),
        ("experts.1.up_prj.weight", MATRIX),
        ("experts.1.w3.weight", MATRIX),
        ("experts.gate_up_prj", STACK),
        ("experts.gate_up_proj", STACK),
    ],
)
def test_a_tensor_that_the_model_skips_is_refused(name, tensor, first):
    stray, message = (BLOCK + name, tensor), re.escape(f"{BLOCK}{name} is no name under which")
    for weights in [stray], [stray, *GOOD], iter([*GOOD, stray]):
        with pytest.raises(MoEEpConfigError, match=message):
            list(started_from(first).checked(weights))


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.weight",
        "model.layers.0.self_attn.qkv_proj.weight",
        "model.layers.1.mlp.experts.0.linear.weight",
        "visual.blocks.0.mlp.experts.0.linear.weight",
        f"{BLOCK}gate.weight",
        f"{BLOCK}shared_expert_gate.weight",
        f"{BLOCK}shared_experts.linear.weight",
        f"{BLOCK}experts.router.weight",
        f"{BLOCK}experts.e_score_correction_bias",
        f"{BLOCK}experts.0.up_proj.input_scale",
    ],
)
def test_other_modules_pass(name):
    weights = [*GOOD, (name, MATRIX)]
    assert started_from(GOOD).checked(weights) is weights


@pytest.mark.parametrize("has_loader", [True, False])
@torch.inference_mode()
def test_a_model_is_asked_once_and_keeps_its_weights(has_loader):
    model = Model(r"1\.linear\.weight", has_loader)  # Expert 0 is another rank's.
    own = [(f"{BLOCK}experts.{expert}.linear.weight", MATRIX) for expert in range(2)]
    update = started_from([], model)
    for each in update, update.anew():
        assert each.checked(own) is own
        each.require_whole_model()
    assert model.calls == 1 and not model.weight.any()
    model.load_weights(own)
    assert model.weight.all()


@pytest.mark.parametrize("name", ["experts.0.up_proj.base_layer.weight", "experts.0.w13.weight"])
def test_the_shape_is_checked_under_the_names_of_trainers(name):
    with pytest.raises(MoEEpConfigError, match=r"has the shape \[8, 32\]"):
        started_from(GOOD, Model(".*")).checked([(BLOCK + name, MATRIX[:8])])
