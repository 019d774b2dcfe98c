"""What dispatch and combine must give, in plain torch, from the batches of all ranks."""

from dataclasses import dataclass, replace

import torch

from format_oracle import BLOCK, divide, group_amax, spread_groups, to_fp8
from moe_ep import (
    CombineInputParams,
    DispatchInputParams,
    EpAlgorithm,
    EpLayout,
    HandleAlgoKnobTopKWeights,
    HandleParams,
)

LAYOUTS = {
    "expert_major": {},
    "rank_major": {"layout": EpLayout.RANK_MAJOR},
    "high_throughput": {"algorithm": EpAlgorithm.HIGH_THROUGHPUT},
}
# A result and its token's sum are each rounded to bf16, and the terms of a sum share their sign.
TWO_ROUNDINGS = {"rtol": 2**-7, "atol": 0.0}


def params_of(problem, layout, **changes):
    return replace(problem.fleet(), **LAYOUTS[layout] | changes)


def hard_batches(problem, counts):
    """Batches with unused slots, repeated experts, a token that goes nowhere, and int64 ids."""
    batches = [problem.batch(count) for count in counts]
    for t in batches:
        t.topk_ids[1::3, -1] = t.topk_ids[1::3, 0]
        t.topk_ids[2::3, 0] = -1
        t.topk_ids[4:5] = -1
    batches[-1].topk_ids = batches[-1].topk_ids.long()
    return batches


def to_wire(x, power_of_two):
    """The e4m3 codes and the scales of tokens."""
    amax = group_amax(x.float(), BLOCK)
    scales = divide(amax, 448)
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    scales = torch.where(amax > 0, scales, 1.0)
    return to_fp8(x.float() / spread_groups(scales, BLOCK, x.shape[1])), scales


def from_wire(codes, scales):
    return codes.float() * scales.repeat_interleave(BLOCK, -1)[..., : codes.shape[-1]]


@dataclass
class Round:
    """One rank's view of a round in which expert e multiplies by e + 1."""

    problem: object
    layout: str
    rank: int
    batches: list
    fp8: str | None = None  # "fp8" or "fp8_power_of_two"
    capacity: int | None = None

    def __post_init__(self):
        self.own = self.batches[self.rank]
        self.ranks = self.capacity or len(self.batches)
        self.local = self.problem.experts // self.ranks
        self.first = self.rank * self.local
        self.tokens = DispatchInputParams([self.own.hidden_states])

    def handle(self, fleet, *knobs):
        weights = HandleAlgoKnobTopKWeights(self.own.topk_weights)
        return fleet.create_handle(HandleParams(self.own.topk_ids), [weights, *knobs])

    def run(self, fleet, *knobs):
        handle = self.handle(fleet, *knobs)
        received = handle.dispatch(self.tokens)
        self.assert_received(received)
        self.assert_combined(handle.combine(self.results(received)).x)
        handle.destroy()
        return received

    def results(self, received):
        rows = received.expert_tensors
        rows = from_wire(rows, received.expert_scales) if self.fp8 else rows.float()
        if self.layout == "expert_major":
            gains = self.first + 1 + torch.arange(self.local, device=rows.device)[:, None, None]
        else:
            gains = (self.first + 1 + received.recv_topk_idx) * received.recv_topk_weights
            gains = gains.sum(1).view(*rows.shape[:2], 1)
        return CombineInputParams([(rows * gains).bfloat16()])

    def assert_combined(self, y):
        x, ids = self.own.hidden_states, self.own.topk_ids
        if self.fp8:
            x = from_wire(*to_wire(x, self.fp8 == "fp8_power_of_two"))
        served = (ids >= 0) & (ids < self.local * len(self.batches))
        gains = torch.where(served, (ids + 1) * self.own.topk_weights.double(), 0.0)
        assert y.dtype == torch.bfloat16
        torch.testing.assert_close(y.double(), x.double() * gains.sum(1, True), **TWO_ROUNDINGS)

    def assert_received(self, received):
        most, rows = self.problem.capacity, received.expert_tensors
        assert received.get_num_tokens() == most * self.ranks
        x = torch.cat([t.hidden_states for t in self.batches])
        ids = torch.cat([t.topk_ids.long() for t in self.batches]) - self.first
        is_local = (ids >= 0) & (ids < self.local)
        if self.layout == "expert_major":
            assert rows.shape == (self.local, most * self.ranks, x.shape[1])
            assert received.recv_topk_idx is received.recv_topk_weights is None
            groups = [(ids == expert).any(1).nonzero()[:, 0] for expert in range(self.local)]
        else:
            assert rows.shape == (self.ranks, most, x.shape[1])
            lengths = torch.tensor([t.num_tokens for t in self.batches])
            sources = torch.repeat_interleave(lengths).to(x.device)
            groups = [(is_local.any(1) & (sources == r)).nonzero()[:, 0] for r in range(self.ranks)]
        assert received.expert_counts.dtype == torch.int32
        assert received.expert_counts.tolist() == [len(group) for group in groups]

        sent = torch.cat(groups)
        places = [
            g * rows.shape[1] + i for g, group in enumerate(groups) for i in range(len(group))
        ]
        places = list(range(len(sent))) if self.layout == "high_throughput" else places
        if self.fp8:
            x, scales = to_wire(x, self.fp8 == "fp8_power_of_two")
            assert torch.equal(received.expert_scales.flatten(0, 1)[places], scales[sent])
        else:
            assert received.expert_scales is None
        assert rows.dtype == x.dtype
        assert torch.equal(rows.view(torch.uint8).flatten(0, 1)[places], x.view(torch.uint8)[sent])
        if received.recv_total_counter is not None:
            assert received.recv_total_counter.tolist() == [len(sent)]
        if self.layout == "expert_major":
            return

        weights = torch.cat([t.topk_weights for t in self.batches])
        id_dtype = torch.int32 if self.layout == "rank_major" else torch.int64
        for found, values, blank in (
            (received.recv_topk_idx, ids.to(id_dtype), -1),
            (received.recv_topk_weights, weights, 0),
        ):
            expected = values.new_full((most * self.ranks, ids.shape[1]), blank)
            expected[places] = torch.where(is_local, values, blank)[sent]
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
