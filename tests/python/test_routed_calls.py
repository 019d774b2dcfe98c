"""A router that runs in its layer's call gives the bits of one that runs before it."""

import ctypes
from dataclasses import replace

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

from layer_problem import Problem, same_bits
from moe_ep import BootstrapConfig, MoEEpConfigError, MoEEpTensors
from moe_ep.checkpoint.block_parts import BlockParts
from moe_ep.checkpoint.routers import BlockRule
from moe_ep.integrations.block.build import build_block
from test_router import RULES


class Whole:
    """A block of random weights. Its shared expert has a gate, and `pieces` slots."""

    def __init__(self, device, name, mode="bf16", hidden=128, pieces=1, exact=True, **options):
        has_offsets = options.pop("offsets", True)
        experts, top_k, scoring, biased, rule = RULES[name]
        problem = self.problem = Problem(device, mode, 1, experts, top_k, hidden, capacity=20)
        shared = replace(problem, experts=1, top_k=1, intermediate=128 * pieces) if pieces else None
        rows = (problem.uniform(experts + 1, hidden) - 0.5) * 4 / hidden**0.5
        rows = rows.bfloat16() if exact else rows
        offsets, bias = problem.uniform(2, experts) / 4
        given = rows[:-1], offsets if has_offsets else None, bias if biased else None, None, None
        parts = BlockParts(*given, shared and shared.pack, shared and rows[-1:])
        rule = BlockRule(scoring=scoring, **{"renormalize": False} | rule)
        kernel = problem.backend(**options).megakernel
        alone = BootstrapConfig(1, 0)
        self.block = build_block(rule, parts, problem.pack, alone, problem.fleet(), kernel)

    def tokens(self, count):
        return self.problem.batch(count).hidden_states

    def apart(self, x):
        """The result, ids and weights, with the router's own launch."""
        routes = self.block._router.route(x, None, None, None)
        y = self.block.experts(MoEEpTensors(x, *routes))
        return y, *(each[:, : self.problem.top_k].contiguous() for each in routes)

    def assert_same(self, x, found):
        for own, expected in zip(found, self.apart(x), strict=True):
            assert same_bits(own, expected)

    def check(self, counts=(1, 2, 1, 3, 0, 8, 20, 1)):
        batches = [self.tokens(count) for count in counts]
        results = [self.block(x, return_routing=True) for x in batches]
        for x, found in zip(batches, results, strict=True):
            assert found[0].isfinite().all()
            self.assert_same(x, found)
        self.block.check()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"hidden": 2080, "pieces": 4}),
        ("deepseek_v2", {"pieces": 2}),
        ("smallest", {"hidden": 32}),
        ("epsilon", {"pieces": 0, "max_sms": 1}),
    ],
)
def test_any_rule_and_count(device, name, options):
    Whole(device, name, **options).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", {"hidden": 512}),
        ("qwen3.5", {"max_sms": 5, "exact": False}),
        ("deepseek_v3", {"hidden": 2304, "exact": False}),
        ("deepseek_v4", {"pieces": 0}),
        ("glm", {"hidden": 2304, "exact": False}),
        ("largest", {"pieces": 0}),
    ],
)
def test_many_experts(name, options):
    Whole("cuda", name, **options).check()


@pytest.mark.gpu
def test_any_format(kernel_mode):
    Whole("cuda", "qwen2", kernel_mode, pieces=int("+" not in kernel_mode)).check((1, 3, 8, 2))


@pytest.mark.parametrize("bits", [-1, 0x7FC0, 0x7F80])
def test_a_token_that_is_not_finite_reaches_no_other(device, bits):
    whole = Whole(device, "qwen2")
    x = whole.tokens(3)
    clean = whole.block(x)
    x.view(torch.int16)[1] = bits
    y = whole.block(x)
    whole.block.check()
    assert y[1].isnan().all()
    torch.testing.assert_close(y[::2], clean[::2], rtol=2e-2, atol=1e-2)  # The shares have moved.
    whole.check((3, 1))


def test_the_first_of_equal_experts_wins(device):
    whole = Whole(device, "qwen2", offsets=False)
    _, ids, _ = whole.block(whole.tokens(2) * 0, return_routing=True)
    assert ids.tolist() == [[0, 1, 2, 3]] * 2


def test_a_router_of_other_experts_is_refused():
    whole = Whole("cpu", "qwen2", pieces=0)
    fewer = replace(whole.problem, experts=30).layer()
    with pytest.raises(MoEEpConfigError, match=r"router has 60 experts .* the layer has 30"):
        whole.block._router.launch_with(fewer, whole.tokens(1))


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "launches"), [(1, 1), (3, 1), (4, 2)])
def test_a_graph_of_a_short_call_has_one_launch(count, launches):
    whole = Whole("cuda", "glm")
    if not whole.block.experts.describe()["kernel"].startswith("sm90"):
        pytest.skip("only Hopper has short calls")
    static, graph = whole.tokens(count), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        y = whole.block(static)
    nodes, handle = ctypes.c_size_t(), ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
    assert nodes.value == launches
    batches, results = [whole.tokens(count) for _ in range(25)], []
    for x in batches:  # No replay may take the products of an earlier one.
        static.copy_(x)
        graph.replay()
        results.append(y.clone())
    assert all(same_bits(y, whole.apart(x)[0]) for x, y in zip(batches, results, strict=True))
    whole.block.check()


HOLD = """
__global__ void hold(volatile int* started, volatile int* released) {
  if (threadIdx.x == 0) started[blockIdx.x] = 1;
  for (int i = 0; i < 10000 && *released == 0; ++i) __nanosleep(500000);
}
"""


@pytest.mark.gpu
@pytest.mark.skipif(CUDA_HOME is None, reason="torch needs the toolkit to compile a kernel")
@pytest.mark.parametrize("free", [1, 20])
def test_it_finishes_on_fewer_sms_than_the_router_has_tiles(free):
    whole, hold = Whole("cuda", "qwen3.5"), torch.cuda._compile_kernel(HOLD, "hold")
    batches = [whole.tokens(count) for count in (1, 2, 1)]
    whole.check((1, 2, 1))  # Loads the kernels, and leaves memory in torch's cache.
    held = torch.cuda.get_device_properties(None).multi_processor_count - free
    started, released = (torch.zeros(n, dtype=torch.int32).pin_memory() for n in (held, 1))
    holder = torch.cuda.Stream()
    hold((held, 1, 1), (1024, 1, 1), [started, released], stream=holder)
    while not started.all() and not holder.query():
        pass
    results = [whole.block(x, return_routing=True) for x in batches]
    whole.block.check()
    still_held = not holder.query()
    released.fill_(1)
    torch.cuda.synchronize()
    for x, found in zip(batches, results, strict=True):
        whole.assert_same(x, found)
    assert still_held
