"""The router's launch agrees with the same rule in torch, in float64."""

import pytest
import torch

from moe_ep import MoEEpConfigError, _core

SCORES = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}
GROUPS = {"num_groups": 8, "top_groups": 4}
# Experts, top-k, scoring, whether there is a bias, and the rest of the rule.
RULES = {
    "qwen2": (60, 4, "softmax", False, {}),
    "qwen3.5": (512, 10, "softmax", False, {"renormalize": True}),
    "deepseek_v2": (160, 6, "softmax", False, GROUPS | {"group_top_k": 1, "scale": 16.0}),
    "deepseek_v3": (256, 8, "sigmoid", True, GROUPS | {"renormalize": True, "scale": 2.5}),
    "deepseek_v4": (384, 6, "sqrtsoftplus", True, {"renormalize": True, "scale": 1.5}),
    "glm": (160, 8, "sigmoid", True, {"renormalize": True, "scale": 2.5}),
    "largest": (1024, 32, "softmax", True, {"num_groups": 32, "top_groups": 3}),
    "epsilon": (5, 5, "sigmoid", False, {"renormalize": True, "epsilon": 0.5}),
    "smallest": (1, 1, "sigmoid", False, {}),
}


def route(logits, bias, top_k, scoring, ids=None, **rule):
    router = _core.Router(logits.device.index, logits.shape[1], top_k, scoring, **rule)
    weights = logits.new_empty(len(logits), top_k)
    chosen = weights.to(torch.int32) if ids is None else ids
    stream = torch.cuda.current_stream().cuda_stream if logits.is_cuda else 0
    router.route(logits, bias, chosen, weights, stream, ids is not None)
    return chosen.cpu().long(), weights.cpu()


def reference(logits, bias, top_k, scoring, num_groups=1, top_groups=1, group_top_k=2, **rule):
    """Ids, weights, and the tokens whose choice is too clear for fp32's rounding to change it."""
    scores = SCORES[scoring](logits.cpu().double())
    merit = scores if bias is None else scores + bias.cpu()
    clear = torch.ones(len(scores), dtype=torch.bool)

    def best(values, count):
        values, order = values.sort(descending=True)
        gaps = -values[:, : count + 1].diff()
        magnitude = values[:, : gaps.shape[1]].abs() + (0 if bias is None else 1)
        clear.logical_and_((gaps > 2e-6 * magnitude).all(1))
        return order[:, :count]

    if top_groups < num_groups:
        kept = best(merit.unflatten(1, (num_groups, -1)).topk(group_top_k)[0].sum(2), top_groups)
        group = torch.arange(merit.shape[1]) // (merit.shape[1] // num_groups)
        merit = merit.where((group[:, None] == kept[:, None]).any(2), -torch.inf)
    ids = best(merit, top_k)
    weights = scores.gather(1, ids)
    if rule.get("renormalize"):
        weights = weights / (weights.sum(1, keepdim=True) + rule.get("epsilon", 0))
    return ids, weights * rule.get("scale", 1), clear


def problem(name, device, tokens=300):
    experts, top_k, scoring, biased, rule = RULES[name]
    generator = torch.Generator().manual_seed(0)
    padded = (2 * torch.randn(tokens, experts + 3, generator=generator)).to(device)
    bias = (torch.randn(experts, generator=generator) / 8 - 1).to(device) if biased else None
    return (padded[:, 1 : experts + 1], bias, top_k, scoring), rule


@pytest.mark.parametrize(
    ("name", "tokens"), [*((name, 300) for name in RULES), ("qwen2", 1), ("epsilon", 40_000)]
)
def test_rule(device, name, tokens):
    arguments, rule = problem(name, device, tokens)
    ids, weights = route(*arguments, **rule)
    expected_ids, expected, clear = reference(*arguments, **rule)
    assert clear.float().mean() > 0.9
    assert torch.equal(ids[clear], expected_ids[clear])
    torch.testing.assert_close(weights[clear].double(), expected[clear], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["qwen2", "deepseek_v3", "deepseek_v4"])
def test_values_that_are_not_finite_stay_in_their_token(device, name):
    (logits, *rest), rule = problem(name, device, 8)
    before = route(logits, *rest, **rule)
    logits[1, 7], logits[3], logits[4], logits[6] = torch.nan, -torch.nan, -torch.inf, torch.inf
    ids, weights = route(logits, *rest, **rule)
    others = [0, 2, 5, 7]
    assert torch.equal(ids[others], before[0][others])
    assert torch.equal(weights[others], before[1][others])
    assert weights[[1, 3]].isnan().any(1).all()
    for row in ids.tolist():
        assert len(set(row) & set(range(logits.shape[1]))) == len(row)


def test_the_first_of_equals_wins_and_saturated_scores_keep_their_order(device):
    logits = torch.zeros(2, 70, device=device)
    logits[0, 0], logits[1, [69, 3, 40]] = -0.0, torch.tensor([50.0, 40.0, 30.0], device=device)
    assert route(logits, None, 3, "sigmoid")[0].tolist() == [[0, 1, 2], [69, 3, 40]]


def test_given_ids_are_weighed(device):
    (logits, *_), _ = problem("qwen2", device, 3)
    given = torch.tensor([[59, 0], [4, 4], [60, -1]], dtype=torch.int32, device=device)
    ids, weights = route(logits, None, 2, "softmax", given.clone(), scale=2.0)
    assert ids.tolist() == given.tolist()
    torch.testing.assert_close(weights[:2], 2 * logits.cpu().softmax(1).gather(1, ids[:2]))
    assert weights[2, 0].isnan() and weights[2, 1] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 1025}, "num_experts is 1025. Set it between 1 and 1024"),
        ({"scoring": "tanh"}, 'scoring is "tanh"'),
        ({"num_groups": 3}, "num_groups is 3, which does not divide"),
        ({"top_groups": 2}, "top_groups is 2"),
        ({"num_groups": 8, "top_groups": 2}, "group_top_k is 2. Set it between 1 and 1"),
        ({"num_groups": 4, "top_k": 3}, "top_k is 3. Set it between 1 and 2"),
        ({"scale": float("inf")}, "scale is inf"),
        ({"epsilon": -1.0}, "epsilon is -1"),
    ],
)
def test_bad_rule(change, message):
    with pytest.raises(MoEEpConfigError, match=message):
        _core.Router(None, **{"num_experts": 8, "top_k": 2, "scoring": "softmax"} | change)


def test_bad_tensors():
    logits, ids = torch.zeros(4, 8), torch.zeros(4, 2, dtype=torch.int32)
    good = {"logits": logits, "bias": None, "topk_ids": ids, "topk_weights": torch.zeros(4, 2)}
    for name, tensor, message in [
        ("logits", logits[:, :7], r"logits has shape \[4, 7\]"),
        ("logits", logits.bfloat16(), "logits has dtype bfloat16"),
        ("logits", torch.zeros(8, 4).T, "logits has strides"),
        ("bias", torch.zeros(7), r"bias has shape \[7\]"),
        ("topk_ids", ids.long(), "topk_ids has dtype int64"),
        ("topk_weights", torch.zeros(3, 2), r"topk_weights has shape \[3, 2\]"),
        ("topk_weights", logits[0].view(4, 2), "overlaps"),
    ]:
        with pytest.raises(MoEEpConfigError, match=message):
            _core.Router(None, 8, 2, "softmax").route(**good | {name: tensor}, stream=0)


class Whole:
    """A router with weights, a gate and two shared slots."""

    def __init__(self, name, device, hidden, dtype=torch.bfloat16):
        self.experts, self.top_k, self.scoring, biased, self.rule = RULES[name]
        generator = torch.Generator().manual_seed(0)
        rows = torch.randn(self.experts + 1, hidden, generator=generator) / hidden**0.5
        self.rows = rows.to(device, dtype)
        offsets, bias = (torch.randn(2, self.experts, generator=generator) / 8).to(device)
        self.offsets, self.bias = offsets, bias if biased else None
        self.x = torch.randn(70, hidden, generator=generator).to(device, torch.bfloat16)
        rule = _core.Router(self.x.device.index, *RULES[name][:3], **self.rule)
        weights = self.rows[:-1], self.offsets, self.bias, self.rows[-1:]
        self.core = _core.BlockRouter(rule, *weights, 2, 0)

    def route(self, x, ids=None):
        products, stream = None, torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
        if len(x) > self.core.few_tokens():
            products = x.new_empty(len(x), self.core.product_columns(), dtype=torch.float32)
            self.core.multiply(x, products, stream)
        routes = [
            x.new_empty(len(x), self.top_k + 2, dtype=t) for t in (torch.int32, torch.float32)
        ]
        self.core.route(x, products, None, ids, None, routes, stream)
        return routes


@pytest.mark.parametrize(
    ("name", "hidden", "dtype"),
    [
        ("qwen2", 2048, torch.bfloat16),
        ("qwen3.5", 96, torch.float32),
        ("deepseek_v3", 7168, torch.bfloat16),
        ("deepseek_v4", 2080, torch.float32),
        ("smallest", 32, torch.bfloat16),
    ],
)
def test_a_router_with_weights_gives_a_token_the_same_bits_in_any_batch(
    device, name, hidden, dtype
):
    router = Whole(name, device, hidden, dtype)
    ids, weights = (each.cpu() for each in router.route(router.x))
    logits = (router.x.double() @ router.rows.double().T).cpu()
    arguments = logits[:, :-1] + router.offsets.cpu(), router.bias, router.top_k, router.scoring
    expected_ids, expected, clear = reference(*arguments, **router.rule)
    assert clear.float().mean() > 0.9
    assert torch.equal(ids[clear, :-2].long(), expected_ids[clear])
    assert (ids[:, -2:] == router.experts + torch.arange(2)).all()
    expected = torch.cat([expected, logits[:, -1:].sigmoid().expand(-1, 2)], 1)
    torch.testing.assert_close(weights[clear].double(), expected[clear], rtol=5e-5, atol=0)
    router.x[30, 5] = torch.nan
    few = (0, 1), (1, 17), (20, 29), (40, 45), (25, 35), (3, 20), (69, 70), (5, 5)
    for first, end in *few, (2, 66), (9, 41), (31, 64), (0, 50), (7, 8):
        own_ids, own_weights = (each.cpu() for each in router.route(router.x[first:end]))
        clean = torch.arange(first, end) != 30
        assert torch.equal(own_ids[clean], ids[first:end][clean])
        assert torch.equal(own_weights[clean], weights[first:end][clean])


def test_a_given_id_never_becomes_a_shared_expert(device):
    router = Whole("qwen2", device, 64)
    given = torch.tensor([[59, 60, 61, -1], [62, 2**32, -(2**32), -2]], device=device)
    ids, _ = router.route(router.x[:2], given)
    assert ids.tolist() == [[59, 62, 62, -1, 60, 61], [62, 2**31 - 1, -(2**31), -2, 60, 61]]


@pytest.mark.gpu
def test_streams_and_graphs_take_turns_at_a_router():
    router = Whole("deepseek_v3", "cuda", 2048)
    expected, static = router.route(router.x), router.x[:3].clone()
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(3)]
    with torch.cuda.graph(graph):
        replayed = router.route(static)
    found = []
    for first in range(60):
        with torch.cuda.stream(streams[first % 3]):
            found.append((first, router.route(router.x[first : first + 3])))
    torch.cuda.synchronize()
    for first in range(60):
        static.copy_(router.x[first : first + 3])
        graph.replay()
        found.append((first, [each.clone() for each in replayed]))
    for first, routes in found:
        for own, whole in zip(routes, expected, strict=True):
            assert torch.equal(own, whole[first : first + 3])


@pytest.mark.parametrize("tokens", [3, 16, 70])
def test_a_router_reads_lent_weights_and_skips_padding(device, tokens):
    own = Whole("deepseek_v3", device, 96)
    rule = _core.Router(own.x.device.index, *RULES["deepseek_v3"][:3], **own.rule)
    core = _core.BlockRouter(rule, own.rows[:-1], None, None, own.rows[-1:], 2, 0, in_place=True)
    matrix = torch.nn.functional.pad(own.rows, (0, 0, 0, 7), value=torch.nan)
    x, lent = own.x[:tokens], (matrix, own.offsets, own.bias)
    ids, weights = own.route(x)
    routes, products = [torch.empty_like(ids), torch.empty_like(weights)], None
    if tokens > core.few_tokens():
        products = x.new_empty(tokens, len(matrix), dtype=torch.float32)
        core.multiply(x, products, 0, lent)
    is_padding = torch.arange(tokens, device=device) % 3 == 1
    core.route(x, products, None, None, None, routes, 0, lent, is_padding)
    assert torch.equal(routes[0], ids.masked_fill(is_padding[:, None], -1))
    assert torch.equal(routes[1], weights)
    for router, *given, message in [
        (core, None, None, "weights is not given"),
        (own.core, lent, None, "the router has its own"),
        (core, (own.rows, None, None), None, "matrix"),
        (core, (matrix, None, own.bias.bfloat16()), None, "correction_bias"),
        (core, lent, is_padding[1:], "is_padding"),
    ]:
        with pytest.raises(MoEEpConfigError, match=message):
            router.route(x, products, None, None, None, routes, 0, *given)
