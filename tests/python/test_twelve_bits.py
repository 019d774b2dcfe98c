"""`weight_format="bf16_12bit"`, which holds bf16 weights exactly in less memory."""

from dataclasses import replace

import pytest
import torch

from layer_problem import Problem, same_bits
from moe_ep import MoEEpConfigError, MoEWeightPack, quantize, run_ranks

TWELVE = {"weight_format": "bf16_12bit"}


@pytest.fixture(
    params=["cpu", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("auto", "portable"))]
)
def device(request, monkeypatch):
    if request.param == "cpu":
        return "cpu"
    monkeypatch.setenv("MOE_EP_KERNEL", request.param)
    return "cuda"


def with_rare_values(problem):
    """A decayed channel, a dead row, a pruned expert, and scattered values of every magnitude."""
    w13, w2 = problem.pack.w13, problem.pack.w2
    w2[:, :, 3] *= 2**-30
    w13[:, 5], w2[:, 6], w13[1, :, ::2] = 0.0, -0.0, 0.0
    for matrix in (w13, w2):
        flat = matrix.view(-1)
        places = (problem.uniform(len(flat) // 3000) * len(flat)).long()
        flat[places] *= (2.0 ** -(problem.uniform(len(places)) * 150)).bfloat16()
    return problem


def assert_holds(layer, pack):
    assert layer.describe()["kernel"].endswith("bf16_12bit")
    assert layer.describe()["weight_format"] == "bf16_12bit"
    held = layer.read_weights()
    for name in ("w13", "w2"):
        given, found = getattr(pack, name).float().cpu(), getattr(held, name)
        assert torch.equal(given.isnan(), found.isnan())
        assert torch.equal(given.nan_to_num(), found.nan_to_num())


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(32, 160), (416, 288)])
def test_it_computes_with_the_same_values_as_bf16(device, hidden, intermediate, activation):
    options = {"activation": activation, "batch_invariant": True}
    problem = Problem(
        device, "bf16", 1, 4, 2, hidden, intermediate, 300, options=options, biases=True
    )
    layer, plain = with_rare_values(problem).layer(**TWELVE), problem.layer()
    assert_holds(layer, problem.pack)
    batches = [problem.batch(tokens) for tokens in (1, 20, 70, 130, 300)]
    outputs = [layer(t) for t in batches]
    problem.assert_accurate(batches, outputs)
    assert all(same_bits(plain(t), y) for t, y in zip(batches, outputs, strict=True))


@pytest.mark.parametrize("ranks", [1, 2])
def test_short_calls_and_pairs_of_blocks(device, ranks):
    problem = Problem(device, "bf16", ranks, 2, 2, 512, 256, 420, options=TWELVE)
    calls = [problem.batches([tokens] * ranks) for tokens in (1, 7, 420)]
    with_rare_values(problem).run_checked(*calls)


def test_a_token_that_meets_only_a_decayed_channel_shows_its_values(device):
    problem = Problem(device, "bf16", 1, 2, 1, 2048, 64, options={"activation": "relu2"})
    problem.pack.w13[:, :, 700] *= 2**-30
    t = problem.batch(4)
    t.hidden_states.zero_()[:, 700] = 2**30
    layer = problem.layer(**TWELVE)
    assert_holds(layer, problem.pack)
    problem.assert_accurate([t], [layer(t)])


def test_every_value_of_bf16_is_kept(device):
    problem = Problem(device, "bf16", 1, 2, 1, 256, 128)
    every = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    problem.pack.w13[0] = every.view(256, 256)
    problem.pack.w13[1] = -problem.pack.w13[0].abs().flip(1)
    assert_holds(problem.layer(**TWELVE), problem.pack)


def test_it_takes_four_fifths_of_the_memory():
    problem = Problem("cpu", "bf16", 1, 1, 1, 512, 256)
    sizes = [problem.layer(**each).describe()["packed_weight_bytes"] for each in (TWELVE, {})]
    assert sizes[0] < 0.8 * sizes[1]


def test_ranks_pull_update_and_move_experts(device):
    problem = with_rare_values(
        Problem(device, ranks=4, intermediate=256, capacity=400, options=TWELVE)
    )
    other = Problem(device, ranks=4, intermediate=256, seed=1)
    batches = problem.batches([400, 0, 1, 30])

    def work(bootstrap):
        layer = problem.layer(bootstrap, other.shard(bootstrap.rank))
        layer.update_weights(problem.shard(bootstrap.rank))
        first = layer(batches[bootstrap.rank])
        assert layer.rebalance(load=[100, 90, 1, 1, 1, 1, 1, 1])["moved"] > 0
        assert same_bits(layer(batches[bootstrap.rank]), first)
        return first

    problem.assert_accurate(batches, run_ranks(work, 4, device))


def test_a_pack_may_ask_for_it_and_other_formats_are_converted(device):
    problem = Problem(device, ranks=1)
    assert_holds(problem.layer(weights=replace(problem.pack, format="bf16_12bit")), problem.pack)
    assert_holds(problem.layer(weights=quantize(problem.pack, "bf16_12bit")), problem.pack)
    narrow = quantize(problem.pack, "mxfp4")
    assert_holds(problem.layer(weights=narrow, **TWELVE), quantize(narrow, "bf16"))


def half_decayed(pack):
    w2 = pack.w2.clone()
    w2[-1, :, ::2] *= 2**-30
    return MoEWeightPack(pack.w13, w2)


def test_if_one_ranks_weights_do_not_fit_all_warn_and_hold_bf16(device):
    problem = Problem(device, options=TWELVE)
    problem.pack = half_decayed(problem.pack)
    with pytest.warns(UserWarning, match="not fit in 12 bits.*holds its weights in bf16 instead"):
        facts = run_ranks(lambda each: problem.layer(each).describe(), 2, device)
        problem.run_checked(problem.batches())
    assert all(each["kernel"].endswith("_bf16") for each in facts)
    assert [each["weight_format"] for each in facts] == ["bf16"] * 2


def test_an_update_that_does_not_fit_is_refused_and_changes_nothing(device):
    problem = Problem(device, ranks=1, options=TWELVE)
    layer = problem.layer()
    with pytest.raises(MoEEpConfigError, match=r'w2, local expert 7.*weight_format="bf16"'):
        layer.update_weights(half_decayed(Problem(device, ranks=1, seed=1).pack))
    assert_holds(layer, problem.pack)
