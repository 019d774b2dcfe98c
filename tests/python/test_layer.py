"""A layer as an object: what it takes, keeps, reports and frees."""

import gc
import math
import re
import weakref
from pathlib import Path

import pytest
import torch

from format_oracle import QUANTIZERS
from layer_problem import Problem, same_bits
from moe_ep import MoEEpConfigError, MoEEpTensors, MoEWeightPack, run_ranks


def test_is_a_module_that_takes_parameters(device):
    problem = Problem(device)
    t = problem.batch(16)
    parameters = MoEWeightPack(*map(torch.nn.Parameter, (problem.pack.w13, problem.pack.w2)))
    model = torch.nn.Sequential(problem.layer(weights=parameters)).eval()
    t.hidden_states.requires_grad_()
    t.topk_weights.requires_grad_()
    y = model(t)
    with pytest.warns(UserWarning, match="persistent_weights"):
        assert model.state_dict() == {}
    with torch.inference_mode():
        assert same_bits(model(t), y)
        problem.assert_accurate([t], [y])


def test_keeps_no_source_weights(device):
    problem = Problem(device)
    source = MoEWeightPack(problem.pack.w13.clone(), problem.pack.w2.clone())
    layer, t = problem.layer(weights=source), problem.batch(16)
    source.w13.zero_()
    watched = [weakref.ref(item) for item in (source, source.w13, source.w2)]
    del source
    assert [item() for item in watched] == [None] * 3
    problem.assert_accurate([t], [layer(t)])


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda tensor: tensor.T.contiguous().T,
        lambda tensor: tensor.repeat_interleave(2, 0)[::2],
        lambda tensor: torch.cat([tensor, tensor], 1)[:, tensor.shape[1] :],
        lambda tensor: torch.cat([tensor[0, :1], tensor.flatten()])[1:].view_as(tensor),
    ],
    ids=["transposed", "every other row", "columns of a wider tensor", "unaligned"],
)
def test_inputs_with_any_strides(device, rearrange):
    problem = Problem(device)
    layer, t = problem.layer(), problem.batch(16)
    y = layer(MoEEpTensors(*map(rearrange, (t.hidden_states, t.topk_ids, t.topk_weights))))
    assert y.is_contiguous()
    assert same_bits(y, layer(t))


def test_outputs_are_new_and_inputs_untouched(device):
    problem = Problem(device)
    layer, batches = problem.layer(), problem.batches([16, 16, 16])
    before = batches[0].hidden_states.clone()
    outputs = [layer(t) for t in batches]
    layer.destroy()
    assert same_bits(batches[0].hidden_states, before)
    problem.assert_accurate(batches, outputs)


def test_describe(device, mode):
    problem = Problem(device, mode, options={"activation": "situ"})
    facts, expected = problem.layer().describe(), problem.mode
    assert facts["kernel"].split("_", 1)[1] == expected.encoding
    assert facts["device"].startswith(device)
    assert facts["weight_format"] == expected.format
    assert facts["activation_format"] == expected.activation_format
    assert facts["activation"] == "situ"
    assert (facts["conversion_error"], facts["warning"]) == (0, "")
    assert facts["peak_build_bytes"] <= facts["packed_weight_bytes"] + facts["workspace_bytes"]


@pytest.mark.parametrize(("hidden", "intermediate"), [(2880, 2880), (2688, 1856), (2048, 768)])
def test_weights_take_little_more_than_their_checkpoint(device, kernel_mode, hidden, intermediate):
    problem = Problem(device, kernel_mode, 1, 1, 1, 32, 32)
    problem.hidden, problem.intermediate = hidden, intermediate
    tensors = {}
    for name, height, width in [("w13", 2 * intermediate, hidden), ("w2", hidden, intermediate)]:
        row = problem.uniform(1, 1, width)
        codes, scale = QUANTIZERS[problem.mode.format](row, **problem.mode.choices)
        tensors[name] = codes.expand(1, height, -1)
        if scale is not None:
            scale_rows = math.ceil(height / 128) if problem.mode.format == "fp8_block" else height
            tensors[f"{name}_scale"] = scale.expand(1, scale_rows, -1)
    packed_bytes = problem.layer(weights=MoEWeightPack(**tensors)).describe()["packed_weight_bytes"]
    assert tensors["w13"].nbytes + tensors["w2"].nbytes <= packed_bytes
    assert packed_bytes <= 1.1 * sum(tensor.nbytes for tensor in tensors.values())


def test_workspace_grows_with_routes_not_experts(device):
    def workspace(experts, capacity):
        problem = Problem(device, experts=experts, intermediate=32, capacity=capacity)
        return problem.layer().describe()["workspace_bytes"]

    base = workspace(8, 8192)
    assert workspace(256, 8192) < 1.1 * base
    assert 1.8 * base < workspace(8, 16384) < 2.1 * base


def test_like_layers_share_a_workspace_and_outlive_each_other(device, weight_format):
    first, second = Problem(device, weight_format), Problem(device, weight_format, seed=1)
    batches = first.batches([16, 5])

    def work(bootstrap):
        a, b, t = first.layer(bootstrap), second.layer(bootstrap), batches[bootstrap.rank]
        assert b.describe()["peak_build_bytes"] == b.describe()["packed_weight_bytes"]
        outputs = [a(t), b(t), a(t)]
        a.destroy()
        outputs.append(b(t))
        b.check()
        return outputs

    from_a, from_b, a_again, b_again = zip(*run_ranks(work, 2, device), strict=True)
    first.assert_accurate(batches * 2, from_a + a_again)
    second.assert_accurate(batches * 2, from_b + b_again)


def test_warmup_and_destroy(device):
    problem = Problem(device)
    layer, t = problem.layer(), problem.batch(16)
    layer.warmup()
    layer.warmup(t)
    problem.assert_accurate([t], [layer(t)])
    layer.destroy()
    layer.destroy()
    for use in (lambda: layer(t), layer.check, layer.describe, layer.warmup):
        with pytest.raises(MoEEpConfigError, match="destroyed"):
            use()


def test_is_freed_without_the_cycle_collector(device):
    gc.disable()
    try:
        watched = weakref.ref(Problem(device).layer())
        assert watched() is None
    finally:
        gc.enable()


def test_the_first_example_of_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert [tuple(y.shape) for y in names["outputs"]] == [(16, 256)] * 4
    assert all(y.isfinite().all() and y.any() for y in names["outputs"])
