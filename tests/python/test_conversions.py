"""fp16 tokens, 16-bit routing weights, and widths that a layer pads."""

from dataclasses import replace

import pytest
import torch

from either_path import PathProblem, each_path
from layer_problem import Problem, same_bits
from moe_ep import (
    AutoExpertsConfig,
    BootstrapConfig,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpTensors,
    MoEWeightPack,
    dequantize,
    quantize,
    run_ranks,
)
from moe_ep.core.kernel.registry import create_split_kernel
from moe_ep.reference import ERROR_BOUNDS, compare, reference_forward


@each_path
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_batches(device, path, dtype):
    problem = PathProblem(device, "uint4_64", path=path)
    batches = [
        MoEEpTensors(t.hidden_states.to(dtype) * 1.01, t.topk_ids, t.topk_weights.to(dtype))
        for t in problem.batches([16, 3])
    ]
    for t, y in zip(batches, problem.run(batches)[0], strict=True):
        assert y.dtype == dtype
        expected = reference_forward(problem.pack, t.hidden_states, t.topk_ids, t.topk_weights)
        assert compare(y, expected).meets(ERROR_BOUNDS["bf16"])


def cut(problem, hidden, intermediate):
    """The problem's weights and a batch at these widths, at which it then builds its layers."""
    source, t, mode = problem.source, problem.batch(problem.capacity), problem.mode
    halves = source.w13.unflatten(1, (2, -1))[:, :, :intermediate, :hidden]
    biases = source.w13_bias.unflatten(1, (2, -1))[:, :, :intermediate].flatten(1)
    pack = MoEWeightPack(
        halves.flatten(1, 2), source.w2[:, :hidden, :intermediate], w13_bias=biases
    )
    problem.pack = quantize(pack, mode.format, **mode.choices)
    problem.hidden, problem.intermediate = hidden, intermediate
    return replace(t, hidden_states=t.hidden_states[:, :hidden])


def assert_right(problem, t, y):
    assert y.shape == t.hidden_states.shape and y.is_contiguous()
    expected = reference_forward(
        dequantize(problem.pack), t.hidden_states, t.topk_ids, t.topk_weights
    )
    assert compare(y, expected).meets(ERROR_BOUNDS[problem.mode.activation_format])


def test_widths_that_are_no_multiples_of_32(device, mode):
    problem = Problem(device, mode, experts=2, hidden=288, intermediate=160, biases=True)
    t = cut(problem, *((264, 136) if problem.mode.format == "int4" else (258, 134)))

    def work(bootstrap):
        layer = problem.layer(bootstrap)
        layer.warmup()
        first = layer(t)
        layer.update_weights(problem.shard(bootstrap.rank))
        assert same_bits(layer(t), first)
        assert dequantize(layer.read_weights()).w2.shape == (
            1,
            problem.hidden,
            problem.intermediate,
        )
        return first, layer

    assert_right(problem, t, run_ranks(work, 2, device)[1][0])


def test_a_shared_expert_is_cut_at_the_unpadded_width(device):
    routed = Problem(device, ranks=1, experts=1, top_k=1, biases=True)
    wide = replace(routed, seed=1)
    t, _ = cut(routed, 250, 50), cut(wide, 250, 100)
    backend = routed.backend()
    backend.shared_expert = wide.pack
    layer = MoEEpLayer(BootstrapConfig(1, 0), routed.fleet(), routed.pack, backend=backend)
    x, ids, weights = t.hidden_states, t.topk_ids, t.topk_weights
    if device == "cpu":
        with pytest.raises(MoEEpConfigError, match=r"hidden_states is a ndarray.*torch tensor"):
            layer(replace(t, hidden_states=x.half().numpy()))
    y = layer(MoEEpTensors(x, ids + torch.arange(3, device=device), weights.expand(-1, 3)))
    expected = sum(reference_forward(each.pack, x, ids, weights) for each in (routed, wide))
    assert compare(y, expected).meets(ERROR_BOUNDS["bf16"])


def test_the_split_path_pads_only_the_intermediate(device):
    problem = PathProblem(device, ranks=1, biases=True, path="split")
    t = cut(problem, 256, 101)
    assert_right(problem, t, problem.layer()(t))
    for hidden, padded in (248, 256), (100, 128):
        cut(problem := PathProblem(device, ranks=1, biases=True, path="split"), hidden, 128)
        message = rf"token_hidden_size is {hidden}.*multiple of 32.* to {padded}"
        with pytest.raises(MoEEpConfigError, match=message):
            problem.layer()
        with pytest.raises(MoEEpConfigError, match=message):
            create_split_kernel(AutoExpertsConfig(128)).preprocess_weights(
                problem.pack, problem.fleet()
            )


def test_a_converted_call_compiles_and_refuses_padded_rows():
    problem = Problem("cpu", ranks=1, biases=True)
    padded = problem.batch(4)
    t = cut(problem, 255, 127)
    layer, t = problem.layer(), replace(t, hidden_states=t.hidden_states.half())
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(t)
    assert y.dtype == torch.float16
    assert_right(problem, t, y)
    with pytest.raises(MoEEpConfigError, match=r"\[4, 256\], but token_hidden_size is 255"):
        layer(padded)


@pytest.mark.gpu
def test_a_converted_call_is_captured():
    problem = Problem("cuda", ranks=1, biases=True)
    t = cut(problem, 250, 100)
    layer, t = problem.layer(), replace(t, hidden_states=t.hidden_states.half())
    layer.warmup(t)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(t)
    t.hidden_states.neg_()
    graph.replay()
    assert_right(problem, t, y)


def test_fp8_blocks_must_not_span_a_padded_gate():
    problem = Problem("cpu", "fp8_block", 1, intermediate=160, biases=True)
    cut(problem, 256, 134)
    problem.pack = replace(problem.pack, w13_scale=problem.pack.w13_scale[:, :3])
    with pytest.raises(MoEEpConfigError, match="blocks that span gate and up"):
        problem.layer()
    assert problem.layer(activation_format="bf16").describe()["kernel"] == "cpu_bytes_to_bf16"


def test_padded_weights_in_12_bits_keep_their_values(device):
    problem = Problem(device, ranks=1, experts=2, biases=True)
    t = cut(problem, 201, 77)
    layer = problem.layer(weight_format="bf16_12bit")
    assert torch.equal(layer.read_weights().w13, problem.pack.w13.float().cpu())
    assert_right(problem, t, layer(t))
