"""Layers that read their weights where they lie, against the reference and against packed ones."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from layer_problem import Problem, map_tensors, same_bits
from moe_ep import BootstrapConfig, MoEEpConfigError, MoEEpLayer, MoEWeightPack, run_ranks

ALONE = BootstrapConfig(world_size=1, rank=0)
FORMULAS = {
    "gate_up": {},
    "up_gate": {"w13_order": "up_gate", "apply_weight_on_input": True},
    "interleaved": {"w13_order": "interleaved", "activation": "swiglu_oai"},
    "no_gate": {"activation": "relu2"},
}
# Whole slabs and steps, and each way in which the last of either can be partial.
WIDTHS = [(256, 256), (32, 32), (160, 96), (192, 192), (96, 320), (288, 288), (128, 128)]


def transposed(pack):
    return replace(pack, w13=pack.w13.mT.contiguous().mT, w2=pack.w2.mT.contiguous().mT)


def among_nans(pack):
    """The matrices as views, with NaN before and after each row and each expert."""

    def surround(matrices):
        flipped = matrices.stride(1) == 1
        inner = matrices.mT if flipped else matrices
        experts, rows, columns = inner.shape
        room = torch.full((experts + 2, rows + 4, columns + 32), torch.nan, device=inner.device)
        view = room.to(inner.dtype)[1:-1, :rows, 16:-16]
        view.copy_(inner)
        return view.mT if flipped else view

    return replace(pack, w13=surround(pack.w13), w2=surround(pack.w2))


def in_place(problem, weights, bootstrap=ALONE, **options):
    backend = replace(problem.backend(**options), weights_in_place=True)
    return MoEEpLayer(bootstrap, problem.fleet(), weights, backend=backend)


@pytest.fixture(params=["bf16", "bf16_transposed", "fp8_block", "fp8_tensor", "fp8_channel"])
def layout(request):
    mode = request.param.removesuffix("_transposed")
    return mode, (lambda pack: pack) if mode == request.param else transposed


@pytest.fixture(
    params=["cpu", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("auto", "portable"))]
)
def back_end(request, monkeypatch):
    if request.param == "cpu":
        return "cpu"
    monkeypatch.setenv("MOE_EP_KERNEL", request.param)
    return "cuda"


@pytest.mark.parametrize("formula", FORMULAS)
def test_every_layout_and_width_gives_the_bits_of_packed_weights(back_end, layout, formula):
    mode, lay_out = layout
    tokens = [1, 3, 9] if back_end == "cpu" else [1, 3, 20, 100, 150, 300]
    for seed, (hidden, intermediate) in enumerate(WIDTHS):
        problem = Problem(
            back_end, mode, 1, 3, 2, hidden, intermediate, max(tokens), seed,
            FORMULAS[formula], biases=seed % 3 != 0,
        )  # fmt: skip
        weights = among_nans(lay_out(problem.pack))
        layer = in_place(problem, weights)
        # Transposed weights have no kernel for short calls, which sums in another order.
        packed = problem.layer(batch_invariant="transposed" in layer.describe()["kernel"])
        for t in map(problem.batch, tokens):
            assert same_bits(layer(t, weights=weights), packed(t)), (
                hidden,
                intermediate,
                t.num_tokens,
            )
        if seed == 0:
            problem.assert_accurate([t], [layer(t, weights=weights)])
        layer.check()


@pytest.mark.gpu
@pytest.mark.parametrize("formula", ["gate_up", "interleaved"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(1024, 512), (992, 480)])
def test_pairs_of_blocks_share_weights_in_place(layout, formula, hidden, intermediate):
    mode, lay_out = layout
    problem = Problem("cuda", mode, 1, 4, 2, hidden, intermediate, 3000, 0, FORMULAS[formula], True)
    weights, t = among_nans(lay_out(problem.pack)), problem.batch(3000)
    y = in_place(problem, weights)(t, weights=weights)
    problem.assert_accurate([t], [y])
    assert same_bits(y, problem.layer()(t))


@pytest.mark.parametrize("most", [16, 300], ids=["pushed", "pulled"])
def test_ranks_read_their_shares_of_one_tensor(device, layout, most):
    mode, lay_out = layout
    problem = Problem(device, mode, ranks=4, capacity=most, options={"max_sms": 3})
    problem.pack = lay_out(problem.pack)
    batches = problem.batches([most, 0, 1, 7])

    def work(bootstrap):
        weights = problem.shard(bootstrap.rank)
        layer = in_place(problem, weights, bootstrap)
        y = layer(batches[bootstrap.rank], weights=weights)
        layer.check()
        return y

    problem.assert_accurate(batches, run_ranks(work, 4, device))


def test_a_layer_follows_writes_and_other_tensors_and_keeps_none(device, weight_format):
    first, second = (Problem(device, weight_format, ranks=1, seed=seed) for seed in (0, 1))
    t, weights = first.batch(16), map_tensors(torch.clone, first.pack)
    layer = in_place(first, weights)
    assert layer.describe()["packed_weight_bytes"] == 0
    first.assert_accurate([t], [layer(t, weights=weights)])
    second.assert_accurate([t], [layer(t, weights=second.pack)])

    for name in ("w13", "w2", "w13_scale", "w2_scale"):
        if getattr(weights, name) is not None:
            getattr(weights, name).data.copy_(getattr(second.pack, name))
    second.assert_accurate([t], [layer(t, weights=weights)])

    alive = weakref.ref(weights.w13)
    del weights
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("first", [False, True], ids=["rows", "transposed"])
def test_weights_may_be_transposed_in_one_call_and_not_in_the_next(back_end, first):
    problem = Problem(back_end, ranks=1, biases=True)
    packs, batches = [problem.pack, transposed(problem.pack)], problem.batches([2, 16])
    layer = in_place(problem, packs[first])
    for pack in packs * 2:
        problem.assert_accurate(batches, [layer(t, weights=pack) for t in batches])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 16])
def test_a_graph_follows_writes(weight_format, tokens):
    first, second = (Problem("cuda", weight_format, ranks=1, seed=seed) for seed in (0, 1))
    t, weights = first.batch(tokens), first.pack
    layer, graph = in_place(first, weights), torch.cuda.CUDAGraph()
    layer.warmup(weights=weights)
    with torch.cuda.graph(graph):
        y = layer(t, weights=weights)
    for name in ("w13", "w2", "w13_scale", "w2_scale"):
        if getattr(weights, name) is not None:
            getattr(weights, name).copy_(getattr(second.pack, name))
    graph.replay()
    second.assert_accurate([t], [y])


def test_compiled_calls_take_the_weights_as_inputs(device):
    first, second = (Problem(device, ranks=1, seed=seed) for seed in (0, 1))
    t, layer = first.batch(16), in_place(first, first.pack)
    labels = {"expert_ids": tuple(range(8)), "w13_order": "gate_up"}

    @torch.compile(backend="aot_eager", fullgraph=True)
    def block(w13, w2):
        return layer(t, weights=MoEWeightPack(w13, w2, **labels))

    for problem in (first, second):
        problem.assert_accurate([t], [block(problem.pack.w13, problem.pack.w2)])


def test_training_the_weights_is_an_error():
    problem = Problem("cpu", ranks=1)
    weights = map_tensors(torch.nn.Parameter, problem.pack)
    y = in_place(problem, weights)(problem.batch(2), weights=weights)
    with pytest.raises(NotImplementedError, match="inference only"):
        y.float().sum().backward()


def test_after_a_new_placement_the_weights_must_name_their_experts(device):
    problem = Problem(device, experts=4)
    batches, placement = problem.batches(), [[3, 0, 1], [1, 2, -1]]

    def work(bootstrap):
        def holding(row):
            return map_tensors(lambda x: x[[max(expert, 0) for expert in row]], problem.pack)

        rank, t = bootstrap.rank, batches[bootstrap.rank]
        before = holding([2 * rank, 2 * rank + 1, -1])
        layer = in_place(problem, before, bootstrap, spare_slots=1)
        first = layer(t, weights=before)
        layer.set_placement(torch.tensor(placement))
        with pytest.raises(MoEEpConfigError, match="expert_ids is missing"):
            layer(t, weights=before)
        with pytest.raises(MoEEpConfigError, match="but this rank serves"):
            layer(t, weights=replace(before, expert_ids=[2 * rank, 2 * rank + 1, -1]))
        second = layer(t, weights=replace(holding(placement[rank]), expert_ids=placement[rank]))
        layer.check()
        return first, second

    for outputs in zip(*run_ranks(work, 2, device), strict=True):
        problem.assert_accurate(batches, outputs)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("mxfp4", {}, "only bf16, fp8_block, fp8_tensor and fp8_channel"),
        ("fp8_block_e5m2", {}, "w13 is float8_e5m2"),
        ("bf16", {"weight_format": "fp8_block"}, "weight_format is fp8_block"),
        ("fp8_tensor+bf16", {}, "activation_format is bf16"),
    ],
)
def test_weights_that_need_converting_are_refused(mode, options, message):
    problem = Problem("cpu", mode, ranks=1)
    with pytest.raises(MoEEpConfigError, match=message):
        in_place(problem, problem.pack, **options)


def test_calls_with_the_wrong_weights_are_refused_and_change_nothing(device):
    problem = Problem(device, ranks=1)
    t, pack, layer = problem.batch(4), problem.pack, in_place(problem, problem.pack)
    wrong = {
        "weights is missing": None,
        "w13 has shape": map_tensors(lambda x: x[:4], pack),
        "w13 is float32": map_tensors(torch.Tensor.float, pack),
        "built for bf16": Problem(device, "fp8_block", ranks=1).pack,
        "w13_order is gate_up": replace(pack, w13_order="interleaved"),
    }
    if device == "cuda":
        wrong |= {
            "w13 is on cpu": map_tensors(torch.Tensor.cpu, pack),
            "w2 is transposed": replace(pack, w2=transposed(pack).w2),
            "w2 has shape .* and strides": replace(pack, w2=pack.w2.repeat(1, 1, 2)[..., ::2]),
            "w2 starts at": replace(pack, w2=pack.w2.repeat(1, 1, 2)[..., 1:129]),
        }
    for message, weights in wrong.items():
        with pytest.raises(MoEEpConfigError, match=message):
            layer(t, weights=weights)
    with pytest.raises(MoEEpConfigError, match="holds none"):
        layer.update_weights(pack)
    with pytest.raises(MoEEpConfigError, match="runs its own copy"):
        problem.layer()(t, weights=pack)
    problem.assert_accurate([t], [layer(t, weights=pack)])
