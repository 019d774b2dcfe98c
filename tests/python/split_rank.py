"""One rank of test_split_transports.py.

As a program (split_rank.py RANK RANKS STORE_FILE) it runs the case on each line of its input, and
answers with a line that holds null or a traceback.
"""

import json
import os
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice

import pytest
import torch

from layer_problem import Problem, same_bits
from moe_ep import (
    AutoExpertsConfig,
    BootstrapConfig,
    CombineInputParams,
    DispatchInputParams,
    FleetAlgoKnobFaultTolerance,
    FleetAlgoKnobQuantization,
    HandleAlgoKnobNumReceivedTokens,
    HandleAlgoKnobSplitOperation,
    HandleParams,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpTransportError,
    QuantType,
    SplitConfig,
    create_fleet,
)
from recorded import assert_bad_id_is_raised
from split_oracle import Round, hard_batches, params_of

UNEVEN, EMPTY, FULL = [16, 0, 5, 1], [0], [16]
DEADLINE_MS = {"cpu": 60_000, "cuda": 10_000}


@dataclass(frozen=True)
class Job:
    bootstrap: BootstrapConfig
    transport: str
    device: str
    layout: str

    def problem(self):
        # The last block of 128 channels is partial.
        ranks = self.bootstrap.world_size
        return Problem(self.device, ranks=ranks, experts=3 * ranks, top_k=3, hidden=288)

    def batches(self, problem, counts):
        return hard_batches(problem, list(islice(cycle(counts), problem.ranks)))

    def round(self, problem, counts=UNEVEN, **options):
        batches = self.batches(problem, counts)
        return Round(problem, self.layout, self.bootstrap.rank, batches, **options)

    def knobs(self):
        return [FleetAlgoKnobFaultTolerance(enabled=False, timeout_ms=DEADLINE_MS[self.device])]

    def new_fleet(self, *knobs):
        params = params_of(self.problem(), self.layout)
        return create_fleet(self.bootstrap, params, [*self.knobs(), *knobs], self.transport)


# The cases of a job share a fleet, so each also shows that the earlier ones left it usable.
fleet_of = cache(Job.new_fleet)


def uneven_and_empty_ranks(job):
    problem, fleet = job.problem(), fleet_of(job)
    total = HandleAlgoKnobNumReceivedTokens(torch.zeros(1, dtype=torch.int64, device=job.device))
    for counts in (UNEVEN, EMPTY, FULL):
        assert job.round(problem, counts).run(fleet, total).recv_total_counter is total.target
    crowded = job.round(problem, FULL)
    for t in crowded.batches:
        t.topk_ids.fill_(problem.experts - 1)
    crowded.run(fleet)
    fleet.check()


def back_to_back(job):
    """Nothing waits between the rounds, so ranks with little to do run ahead."""
    problem, fleet, outputs = job.problem(), fleet_of(job), []
    rounds = [job.round(problem, counts) for counts in [[16, 0, 0, 0], [0, 1, 16, 2]] * 3]
    for each in rounds:
        handle = each.handle(fleet)
        outputs.append(handle.combine(each.results(handle.dispatch(each.tokens))).x)
    for each, y in zip(rounds, outputs, strict=True):
        each.assert_combined(y)


def fp8_dispatch(job):
    power_of_two = job.layout == "rank_major"
    quants = {QuantType.FP8E4M3, QuantType.UE8M0} if power_of_two else {QuantType.FP8E4M3}
    fleet = job.new_fleet(FleetAlgoKnobQuantization(quants))
    each = job.round(job.problem(), fp8="fp8_power_of_two" if power_of_two else "fp8")
    for t in each.batches:
        t.hidden_states[3:4] = 0
    each.run(fleet)
    fleet.check()
    fleet.destroy()


def staging(job):
    problem, fleet = job.problem(), fleet_of(job)
    each = job.round(problem)
    handle = each.handle(fleet, HandleAlgoKnobSplitOperation())
    received = handle.dispatch(each.tokens)
    handle.complete()
    each.assert_received(received)
    y = handle.combine(each.results(received)).x
    handle.complete()
    handle.complete()
    each.assert_combined(y)

    each = job.round(problem, [3, 16, 0, 9])
    handle = each.handle(fleet)
    handle.dispatch_send_only(each.tokens)
    received = handle.dispatch_recv_only()
    each.assert_received(received)
    out = torch.full_like(each.own.hidden_states, torch.nan)
    assert handle.combine(CombineInputParams(each.results(received).x, out)).x is out
    each.assert_combined(out)


def refused(call, *arguments, naming):
    with pytest.raises(MoEEpConfigError, match=naming):
        call(*arguments)


def calls_out_of_order(job):
    """Only rank 0 errs. It sends nothing, so the round goes on."""
    problem, fleet, errs = job.problem(), fleet_of(job), job.bootstrap.rank == 0
    earlier, each = job.round(problem), job.round(problem)
    old, handle = earlier.handle(fleet), each.handle(fleet)
    stale = earlier.results(old.dispatch(earlier.tokens))
    if errs:
        refused(handle.combine, stale, naming="dispatch")
        refused(handle.dispatch_recv_only, naming="dispatch_send_only")
    handle.dispatch_send_only(each.tokens)
    if errs:
        refused(handle.combine, stale, naming="dispatch_recv_only|complete")
    received = handle.dispatch_recv_only()
    if errs:
        refused(old.combine, stale, naming="dispatch")
    each.assert_combined(handle.combine(each.results(received)).x)
    handle.destroy()
    handle.destroy()
    refused(handle.dispatch, each.tokens, naming="destroyed")
    refused(handle.combine, stale, naming="destroyed")
    fleet.check()


def wrong_shapes(job):
    problem, fleet, errs = job.problem(), fleet_of(job), job.bootstrap.rank == 0
    each = job.round(problem)
    x, ids, handle = each.own.hidden_states, each.own.topk_ids, each.handle(fleet)
    if errs:
        refused(fleet.create_handle, HandleParams(ids.repeat(2, 1)), naming="32.*16")
        refused(fleet.create_handle, HandleParams(ids.float()), naming="topk_ids.*float32")
        refused(handle.dispatch, DispatchInputParams([x[:7]]), naming="7")
        refused(handle.dispatch, DispatchInputParams([x.repeat(1, 2)]), naming="576")
    results = each.results(handle.dispatch(each.tokens))
    if errs:
        refused(handle.combine, CombineInputParams([results.x[0][:, :7]]), naming=r"\b7\b")
        refused(handle.combine, CombineInputParams(results.x, x[:9].clone()), naming=r"\b9\b")
        refused(handle.combine, CombineInputParams(results.x, x.float()), naming="float32")
    each.assert_combined(handle.combine(results).x)
    fleet.check()


def layer(job):
    problem, rank = job.problem(), job.bootstrap.rank
    backend = SplitConfig(job.transport, AutoExpertsConfig(problem.intermediate))
    params = params_of(problem, job.layout)
    layer = MoEEpLayer(job.bootstrap, params, problem.shard(rank), job.knobs(), backend)
    batches = [job.batches(problem, counts)[rank] for counts in (UNEVEN, EMPTY, [3, 16, 9, 16])]
    outputs = [layer(t) for t in batches]
    layer.check()
    problem.assert_accurate(batches, outputs)
    if job.device == "cuda":
        _graph(job, layer, batches[2], outputs[2])
    assert same_bits(layer(batches[2]), outputs[2])
    layer.destroy()


def out_of_step(job):
    problem, rank = job.problem(), job.bootstrap.rank
    backend = SplitConfig(job.transport, AutoExpertsConfig(problem.intermediate))
    arguments = job.bootstrap, params_of(problem, job.layout), problem.shard(rank), job.knobs()
    layers = [MoEEpLayer(*arguments, backend) for _ in range(2)]
    t = job.batches(problem, FULL)[rank]
    layers[0].warmup(t)
    with pytest.raises(MoEEpTransportError, match="different layers"):
        layers[rank == 1].warmup(t)
    layers[0].resynchronize()
    assert_bad_id_is_raised(layers[0], t)
    problem.assert_accurate([t, t], [layer(t) for layer in layers])
    for layer in layers:
        layer.destroy()


def _graph(job, layer, t, expected):
    graph = torch.cuda.CUDAGraph()
    if (job.transport, job.layout) == ("nccl_ep", "high_throughput"):
        with torch.cuda.graph(graph):
            t.hidden_states.neg()
            refused(layer, t, naming="peer")
        return
    tokens = t.hidden_states.clone()
    with torch.cuda.graph(graph):
        y = layer(t)
    for values in (-tokens, tokens):
        t.hidden_states.copy_(values)
        graph.replay()
    layer.check()
    assert same_bits(y, expected)


CASES = {
    case.__name__: case
    for case in (
        uneven_and_empty_ranks,
        calls_out_of_order,
        wrong_shapes,
        staging,
        back_to_back,
        fp8_dispatch,
        layer,
        out_of_step,
    )
}


def run_case(bootstrap, case, transport, device, layout):
    if device == "cuda":
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", bootstrap.rank)) % gpus)
        if int(os.environ.get("LOCAL_WORLD_SIZE", bootstrap.world_size)) > gpus:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ.setdefault("NCCL_HOSTID", f"rank{bootstrap.rank}")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    CASES[case](Job(bootstrap, transport, device, layout))


if __name__ == "__main__":
    torch.set_num_threads(1)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print too.
    store = torch.distributed.FileStore(sys.argv[3])
    bootstrap = BootstrapConfig(int(sys.argv[2]), int(sys.argv[1]), tcp_store=store)
    for line in sys.stdin:
        try:
            run_case(bootstrap, *line.split())
            print("null", file=answers)
        except (Exception, pytest.fail.Exception):
            print(json.dumps(traceback.format_exc()), file=answers)
