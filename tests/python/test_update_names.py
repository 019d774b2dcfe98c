"""The engines' plug-ins refuse an update with a tensor that no expert would take."""

import re

import pytest
import torch

from moe_ep import MoEEpConfigError
from moe_ep.checkpoint.layouts import Place
from moe_ep.integrations.updates import Stored, Update

BLOCK = "model.layers.0.mlp."
MATRIX, STACK = torch.zeros(32, 32), torch.zeros(2, 64, 32)
GOOD = [
    (f"{BLOCK}experts.{expert}.{matrix}_proj.weight", MATRIX)
    for expert in range(2)
    for matrix in ("gate", "up", "down")
]


def started_from(weights):
    stored = Stored(2, 32, 32, "bf16", frozenset({"weight", "offset"}))
    update = Update({Place(0): stored})
    list(update.learn(weights))
    return update


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("experts.1.up_proj.wieght", MATRIX),
        ("experts.1.up_projj.weight", MATRIX),
        ("experts.1.up_prj.weight", MATRIX),
        ("experts.gate_up_prj", STACK),
    ],
)
def test_a_misspelt_tensor_is_refused(name, tensor):
    stray, message = (BLOCK + name, tensor), re.escape(f"{BLOCK}{name} is no tensor")
    with pytest.raises(MoEEpConfigError, match=message):
        started_from(GOOD).checked([stray])
    for weights in [stray, *GOOD], iter([*GOOD, stray]):
        with pytest.raises(MoEEpConfigError, match=message):
            list(started_from([]).checked(weights))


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
        f"{BLOCK}experts.0.up_proj.offset",
        f"{BLOCK}experts.w13_offset",
    ],
)
def test_other_modules_and_the_engines_parameters_pass(name):
    weights = [*GOOD, (name, MATRIX)]
    assert started_from(GOOD).checked(weights) is weights


def test_a_model_may_have_a_layout_of_its_own():
    own = [(f"{BLOCK}experts.{expert}.linear.weight", MATRIX) for expert in range(2)]
    for first in own[:1], []:  # A rank may have read only its own experts, or none.
        update = started_from(first)
        assert update.checked(own) is own
        update.require_whole_model()
    with pytest.raises(MoEEpConfigError, match=r"linaer\.weight is no tensor"):
        started_from(own).checked([(f"{BLOCK}experts.0.linaer.weight", MATRIX)])
