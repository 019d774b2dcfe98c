"""A layer changes no weight unasked, but for the roundings that it reports."""

from dataclasses import replace

import pytest
import torch

from format_oracle import E8M0, expert_matrix
from layer_modes import MODES
from layer_problem import Problem
from moe_ep import MoEEpConfigError, MoEEpTransportError, quantize, run_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def unfoldable(device, ranks=1):
    """MXFP8 whose last expert has, in each 128 x 128 block, one weight that dwarfs the rest."""
    problem = Problem(device, "mxfp8", ranks, experts=4)
    problem.source.w2[-1, ::128, 0] = 240 * 2**4
    problem.requantize()
    return problem


@pytest.mark.parametrize("name", MODES)
def test_the_packing_error_is_reported(device, name):
    problem = Problem(device, name, experts=2)
    facts, pack = problem.layer().describe(), problem.pack
    if name in ("int4", "int4_128", "uint4", "uint4_64"):
        matrices = [expert_matrix(pack, m, expert) for m in ("w13", "w2") for expert in range(2)]
        error = max(((w.bfloat16() - w).norm() / w.norm()).item() for w in matrices)
        assert facts["packing_error"] == pytest.approx(error, rel=1e-3)
        assert "rounded to bf16" in facts["notes"][0]
    elif name in ("int8", "fp8_block+bf16"):
        assert 0 < facts["packing_error"] < 2**-8
        assert "rounded to bf16" in facts["notes"][0]
    elif name in ("mxfp8", "mxfp8_e5m2"):
        assert facts["packing_error"] < 1e-4
        assert "folded" in facts["notes"][0]
    else:
        assert facts["packing_error"] == 0


def test_mxfp8_that_cannot_be_folded_runs_in_bf16_with_a_warning(device):
    problem = unfoldable(device)
    with pytest.warns(UserWarning, match='mxfp8.*activation_format="bf16"'):
        layer = problem.layer()
    facts, t = layer.describe(), problem.batch(16)
    assert (facts["activation_format"], facts["packing_error"]) == ("bf16", 0)
    assert torch.equal(layer(t), problem.layer(activation_format="bf16")(t))
    problem.mode = MODES["mxfp8+bf16"]
    problem.assert_accurate([t], [layer(t)])
    with pytest.raises(
        MoEEpConfigError, match=r'move a matrix by 0\.0001\d.*activation_format="bf16"'
    ):
        problem.layer(activation_format="fp8")


def test_all_ranks_follow_one_that_cannot_fold(device):
    problem = unfoldable(device, ranks=4)
    problem.mode, batches = MODES["mxfp8+bf16"], problem.batches()

    def work(bootstrap):
        error = MoEEpConfigError if bootstrap.rank == 3 else MoEEpTransportError
        with pytest.raises(error, match="mxfp8"):
            problem.layer(bootstrap, activation_format="fp8")
        layer = problem.layer(bootstrap)
        assert layer.describe()["activation_format"] == "bf16"
        return layer(batches[bootstrap.rank])

    with pytest.warns(UserWarning, match="mxfp8"):
        outputs = run_ranks(work, 4, device)
    problem.assert_accurate(batches, outputs)


@pytest.mark.parametrize("name", ["fp8_channel", "fp8_channel+bf16", "fp8_block+bf16"])
def test_a_weight_that_is_nan_spoils_its_own_channel(device, name):
    problem = Problem(device, name, 1, experts=2)
    problem.pack.w2.view(torch.uint8)[1, 77, 5] = 0xFF
    y = problem.layer()(problem.batch(16))
    assert y.isnan().any(0).nonzero().tolist() == [[77]] and y[:, 77].isnan().all()


def test_scales_too_small_to_sit_beside_zero_points_are_refused(device):
    problem = Problem(device, "uint4", 1, experts=2)
    problem.pack.w2_scale[1] *= 2.0**-30
    with pytest.raises(MoEEpConfigError, match=r"do not fit the range.*w2_scale, local expert 1"):
        problem.layer()


@pytest.mark.parametrize("name", ["uint4_64", "int4_128", "fp8_block_e5m2", "int8", "fp8_channel"])
def test_an_update_in_bf16_is_converted_to_what_the_layer_holds(device, name):
    problem, other = (Problem(device, name, 1, experts=2, seed=seed) for seed in range(2))
    layer, t = problem.layer(), problem.batch(16)
    layer.update_weights(other.source)
    choices = {"group_size": 64} if "4" in name else problem.mode.choices
    other.pack = quantize(other.source, problem.mode.format, **choices)
    other.assert_accurate([t], [layer(t)])


def with_span(problem, exponents):
    """Makes the scales of 128 channels in one row of w2 span that many exponents."""
    scale = problem.pack.w2_scale.view(torch.uint8)
    scale[1, 77, :4] = scale[1, 77, 0].item()
    scale[1, 77, 2] -= exponents - 1
    problem.pack = replace(problem.pack, w2_scale=scale.view(E8M0))


def test_mxfp4_with_fp8_activations_takes_twelve_exponents(device):
    problem = Problem(device, "mxfp4+fp8", 1, experts=2)
    with_span(problem, 12)
    assert problem.layer().describe()["packing_error"] == 0
    problem.run_checked(problem.batches())

    with_span(problem, 13)
    with pytest.raises(
        MoEEpConfigError, match=r'w2_scale.*expert 1, row 77.*activation_format="bf16"'
    ):
        problem.layer()
    assert problem.layer(activation_format="bf16").describe()["packing_error"] == 0

    with_span(problem, 100)
    problem.pack.w2[1, 77, 32:48] = 0x80  # The scale of a group of zeros does not count.
    problem.run_checked(problem.batches())
