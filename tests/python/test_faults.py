"""Fault masks on fleets and on both layers, and a group that shrinks past a dead rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from either_path import PathProblem, each_path, without_experts
from layer_problem import Problem
from moe_ep import (
    BootstrapConfig,
    CombineInputParams,
    FleetAlgoKnobFaultTolerance,
    MegaConfig,
    MoEEpConfigError,
    MoEEpFaultToleranceUnsupportedError,
    MoEEpRankEvictedError,
    NcclEpConfig,
    PeerConfig,
    SplitConfig,
    create_fleet,
    run_ranks,
    supports_fault_tolerance,
)
from split_oracle import Round

ALONE = BootstrapConfig(1, 0)
MASKING = (FleetAlgoKnobFaultTolerance(timeout_ms=1000),)
QUERIES = ("query_fault", "query_active_mask", "clear_faults", "reconcile_active_mask")


@pytest.mark.filterwarnings("error")
@each_path
def test_a_silent_rank_is_left_out_until_it_is_readmitted(device, path):
    problem = PathProblem(device, ranks=4, path=path, knobs=MASKING)
    calls, barrier = [problem.batches() for _ in range(4)], threading.Barrier(4, timeout=60)

    def work(bootstrap):
        rank, layer = bootstrap.rank, problem.layer(bootstrap)
        barrier.wait()
        outputs = {0: layer(calls[0][rank])}
        assert layer.supports_fault_tolerance
        assert (layer.query_fault(), layer.active_mask_epoch) == (False, 0)
        if rank != 2:
            outputs |= {step: layer(calls[step][rank]) for step in (1, 2)}
            layer.check()
            assert (layer.query_fault(), layer.active_mask_epoch) == (True, 1)
            mask = layer.query_active_mask()
            assert (mask.dtype, mask.device.type) == (torch.int32, device)
            assert mask.tolist() == layer.reconcile_active_mask().tolist() == [1, 1, 0, 1]
            layer.clear_faults()
            assert (layer.query_fault(), layer.active_mask_epoch) == (False, 1)
        barrier.wait()
        if rank == 2:
            with pytest.raises(MoEEpRankEvictedError, match="Rank 2"):
                layer.reconcile_active_mask()
        layer.clear_faults(readmit=True)
        outputs[3] = layer(calls[3][rank])
        assert layer.query_active_mask().tolist() == [1] * 4
        return outputs, layer

    for rank, (outputs, _) in enumerate(run_ranks(work, 4, device)):
        served = [without_experts(calls[s][rank], [4, 5] * (s in (1, 2))) for s in outputs]
        problem.assert_accurate(served, outputs.values())


@pytest.mark.parametrize("transport", ["peer", "nixl_ep"])
def test_a_rank_that_stops_between_dispatch_and_combine(device, transport):
    if not supports_fault_tolerance(transport):
        pytest.skip(f"the library of {transport} is not installed")
    problem = Problem(device, ranks=4)
    calls, barrier = [problem.batches() for _ in range(3)], threading.Barrier(4, timeout=60)

    def work(bootstrap):
        rank, outputs = bootstrap.rank, []
        fleet = create_fleet(bootstrap, problem.fleet(), MASKING, transport)
        barrier.wait()
        for step, batches in enumerate(calls):
            each = Round(problem, "expert_major", rank, batches)
            handle = each.handle(fleet)
            rows = handle.dispatch(each.tokens).expert_tensors
            if (rank, step) == (2, 1):
                break
            outputs.append(handle.combine(CombineInputParams([rows])).x)
        assert fleet.query_active_mask().tolist() == [1, 1, int(rank == 2), 1]
        return outputs, fleet

    for rank, (outputs, _) in enumerate(run_ranks(work, 4, device)):
        assert len(outputs) == (1 if rank == 2 else 3)
        for step, y in enumerate(outputs):
            t = without_experts(calls[step][rank], [4, 5] * (step > 0))
            gains = (t.topk_weights * (t.topk_ids >= 0)).sum(1, keepdim=True)
            torch.testing.assert_close(y.float(), t.hidden_states * gains, rtol=2**-7, atol=0)


def test_a_replica_takes_over_from_a_masked_rank(device):
    problem = PathProblem(device, experts=4, knobs=MASKING, options={"spare_slots": 1})
    t, replica = problem.batch(16), problem.experts_of([3])

    def work(bootstrap):
        layer = problem.layer(bootstrap)
        layer.set_placement([[0, 1, 3], [2, 3, -1]])
        if bootstrap.rank == 1:
            return None, layer
        layer.update_weights(replica, slots=[2])
        layer.set_active_mask([1, 0])
        return layer(t), layer

    (y, _), _ = run_ranks(work, 2, device)
    problem.assert_accurate([without_experts(t, [2])], [y])


def test_survivors_shrink_the_group_without_the_dead_rank():
    problem, store = Problem("cpu", ranks=4, experts=12), torch.distributed.HashStore()
    before, after = problem.batches(), problem.batches([16, 0, 5])
    barrier = threading.Barrier(4, timeout=60)

    def work(rank):
        fleet = create_fleet(
            BootstrapConfig(4, rank, tcp_store=store), problem.fleet(), MASKING, "peer"
        )
        first = Round(problem, "expert_major", rank, before)
        handle = first.handle(fleet)
        barrier.wait()
        if rank == 0:
            return fleet
        handle.dispatch(first.tokens)
        assert fleet.reconcile_active_mask().tolist() == [0, 1, 1, 1]
        fleet.update_topology(BootstrapConfig(3, rank - 1, tcp_store=store))
        assert (fleet.query_fault(), fleet.active_mask_epoch) == (False, 2)
        Round(problem, "expert_major", rank - 1, after).run(fleet)
        assert fleet.query_active_mask().tolist() == [1, 1, 1]
        return fleet

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(4)))) == 4


@each_path
def test_bad_masks_change_nothing(path):
    problem = PathProblem("cpu", path=path, knobs=MASKING)
    bad = {
        "this rank": [0, 0],
        "3 values": [1] * 3,
        r"mask\[1\] is 2": [1, 2],
        "integers": [1.0, 0],
    }

    def work(bootstrap):
        layer, out = problem.layer(bootstrap), torch.zeros(2, dtype=torch.int32)
        for message, mask in bad.items():
            with pytest.raises(MoEEpConfigError, match=message):
                layer.set_active_mask(mask)
        with pytest.raises(MoEEpConfigError, match=r"out is .*int64.*int32"):
            layer.query_active_mask(out.long())
        with pytest.raises(MoEEpConfigError, match="timeout_s is -1"):
            layer.reconcile_active_mask(timeout_s=-1)
        assert layer.active_mask_epoch == 0
        layer.set_active_mask(torch.arange(2) == bootstrap.rank)
        assert layer.query_active_mask(out) is out
        assert (layer.query_fault(), layer.active_mask_epoch) == (False, 1)
        layer.destroy()
        with pytest.raises(MoEEpConfigError, match="destroyed"):
            layer.query_fault()
        return out.tolist()

    assert run_ranks(work, 2, "cpu") == [[1, 0], [0, 1]]


@each_path
def test_every_rank_is_alive_until_the_layer_connects(path):
    problem = PathProblem("cpu", path=path, knobs=MASKING)
    layer = problem.layer(BootstrapConfig(2, 0, auto_bootstrap=False))
    assert (layer.query_active_mask().tolist(), layer.query_fault()) == ([1, 1], False)
    with pytest.raises(MoEEpConfigError, match="not connected"):
        layer.set_active_mask([1, 0])


def test_what_has_no_mask_says_so():
    problem = PathProblem("cpu", knobs=[FleetAlgoKnobFaultTolerance(enabled=False)])
    split = PathProblem("cpu", path="expert_major").layer()
    for owner in (create_fleet(ALONE, problem.fleet(), backend="peer"), problem.layer(), split):
        assert (owner.supports_fault_tolerance, owner.active_mask_epoch) == (False, 0)
        for name in QUERIES:
            with pytest.raises(MoEEpFaultToleranceUnsupportedError, match=name):
                getattr(owner, name)()
        with pytest.raises(MoEEpFaultToleranceUnsupportedError):
            owner.set_active_mask([1])
    with pytest.raises(MoEEpFaultToleranceUnsupportedError, match=r"nccl_ep.*enabled=False"):
        create_fleet(ALONE, problem.fleet(), MASKING, "nccl_ep")
    able = ("peer", PeerConfig(), SplitConfig("peer"), problem.backend())
    unable = ("nccl_ep", NcclEpConfig(), SplitConfig(), MegaConfig(object()), "unknown")
    assert all(map(supports_fault_tolerance, able))
    assert not any(map(supports_fault_tolerance, unable))
