"""What is past a limit is refused before it costs anything, and what is within grows linearly."""

import resource
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from either_path import PathProblem, each_path
from layer_problem import map_tensors
from moe_ep import (
    BootstrapConfig,
    FleetAlgoKnobTopologyCapacity,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpTensors,
    MoEWeightPack,
    plan_placement,
)

ALONE = BootstrapConfig(1, 0)
CAP_BYTES = 64 << 20
HUGE = [2**31, 2**62, 2**64]


@contextmanager
def refused_cheaply(message):
    """Within a second of this thread's own time, which other jobs do not stretch, and the cap."""
    earlier = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + CAP_BYTES, earlier[1]))
    begun = time.thread_time()
    try:
        with pytest.raises(MoEEpConfigError, match=message):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, earlier)
    assert time.thread_time() - begun < 1


@each_path
@pytest.mark.parametrize(
    ("field", "first_past"),
    [("num_experts", 4097), ("max_tokens_per_rank", 131073), ("token_hidden_size", 32800)],
)
def test_fleet_sizes(path, field, first_past):
    problem = PathProblem("cpu", path=path)
    for value in (first_past, *HUGE):
        with refused_cheaply(f"{field} is {value}"):
            fleet = replace(problem.fleet(), **{field: value})
            MoEEpLayer(ALONE, fleet, problem.pack, backend=problem.backend())


@each_path
@pytest.mark.parametrize(("field", "first_past"), [("intermediate", 32800), ("top_k", 33)])
def test_expert_sizes(path, field, first_past):
    problem = PathProblem("cpu", path=path)
    for value in (first_past, *HUGE):
        setattr(problem, field, value)
        with refused_cheaply(f"{field}.* is {value}"):
            problem.layer()


@each_path
def test_ranks(path):
    problem = PathProblem("cpu", path=path)
    for value in (257, *HUGE):
        with refused_cheaply(f"world_size is {value}"):
            problem.layer(BootstrapConfig(value, 0, auto_bootstrap=False), problem.pack)
        with refused_cheaply(f"(?i)capacity.* {value}"):
            knobs = [FleetAlgoKnobTopologyCapacity(value)]
            MoEEpLayer(ALONE, problem.fleet(), problem.pack, knobs, problem.backend())


def test_spare_slots():
    problem = PathProblem("cpu")
    for value in (9, *HUGE):
        with refused_cheaply(f"spare_slots is {value}"):
            problem.layer(spare_slots=value)
        with refused_cheaply(f"spare_slots is {value}"):
            plan_placement([1] * 8, 2, value)


@each_path
def test_weights_past_free_memory(path):
    problem, one = PathProblem("cpu", path=path), torch.zeros(1, 1, 1, dtype=torch.bfloat16)
    problem.experts, problem.hidden, problem.intermediate = 4096, 32768, 32768
    pack = MoEWeightPack(one.expand(4096, 65536, 32768), one.expand(4096, 32768, 32768))
    with refused_cheaply(r"packed weights.*\d.*more ranks"):
        problem.layer(ALONE, pack)


@each_path
def test_a_batch_is_refused_before_it_is_copied(path):
    problem = PathProblem("cpu", path=path)
    layer, t = problem.layer(), problem.batch(1)
    parts = [t.hidden_states, t.topk_ids, t.topk_weights]
    with refused_cheaply(r"1000000000.*max_tokens_per_rank is 16"):
        layer(MoEEpTensors(*(part.expand(10**9, -1) for part in parts)))
    for index, name in enumerate(("hidden_states", "topk_ids", "topk_weights")):
        wide = [*parts[:index], parts[index][:, :1].expand(-1, 10**9), *parts[index + 1 :]]
        with refused_cheaply(f"{name}.*1000000000"):
            layer(MoEEpTensors(*wide))
    with refused_cheaply("1000000000 experts"):
        layer.update_weights(map_tensors(lambda x: x[:1].expand(10**9, -1, -1), problem.pack))
    problem.assert_accurate([t], [layer(t)])


@pytest.mark.parametrize("path", ["mega", "expert_major", "rank_major", "high_throughput"])
@pytest.mark.parametrize("tokens", [1, 16, 1000])
def test_ten_times_the_tokens_take_at_most_eleven_times_the_memory(path, weight_format, tokens):
    problem, sizes = PathProblem("cpu", weight_format, hidden=128, intermediate=32, path=path), []
    for problem.capacity in (tokens, 10 * tokens):
        facts = problem.layer().describe()
        sizes.append(facts["workspace_bytes"] + facts.get("fleet_bytes", 0))
    assert sizes[0] < sizes[1] <= 11 * sizes[0]
