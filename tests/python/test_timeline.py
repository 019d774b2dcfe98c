"""Traced calls, the benchmark's trace file, and its host time. No test asserts a speed."""

import json
from collections import Counter
from itertools import pairwise

import pytest
import torch

from bench.page import all_tables
from moe_ep import BootstrapConfig, MoEEpConfigError, MoEEpTensors
from moe_ep.bench import timeline
from moe_ep.bench.results import Results
from moe_ep.cli import main
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import build_layer, parse_shape, random_batch, uniform_routing

SHAPE = parse_shape("256x128x8x2")
ROLES = {"cpu": ["compute0"], "cuda": ["compute0", "compute1", "weights", "publish", "tokens"]}


def bench(folder, device, *tokens):
    options = ["--device", device, "--shapes", SHAPE.name, "--formats", "bf16", "--no-peers"]
    files = ["--json", str(folder / "run.json"), "--trace", str(folder / "trace")]
    assert main(["bench", *options, *files, "--seconds", "0.001", "--tokens", *tokens]) == 0
    return Results.load(folder / "run.json"), json.loads((folder / "trace").read_text())


@pytest.fixture
def layer(device):
    weights = random_weights(SHAPE, FORMATS["bf16"], range(SHAPE.experts), torch.device(device))
    layer = build_layer(BootstrapConfig(1, 0), SHAPE, weights, 64, max_sms=3)
    yield layer
    layer.destroy()


def test_a_traced_call_gives_the_same_output_and_shows_every_route(layer, device):
    routing = uniform_routing(SHAPE, 40)
    batch = random_batch(SHAPE, routing, torch.device(device))
    launches = []
    output, tracks = timeline.trace_call(layer, batch, lambda: launches.append(1))
    assert launches == [1]
    assert torch.equal(output, layer.forward(batch))
    assert [track[:3] for track in tracks] == [
        (worker, role, False) for worker in range(3) for role in ROLES[device]
    ]
    assert min(spans[0][1] for *_, spans in tracks if spans) == 0
    work = Counter()
    for _, role, _, spans in tracks:
        assert all(a[1] + a[2] == b[1] for a, b in pairwise(spans))
        if role == "compute0":
            assert (spans[0][0], spans[-1][0]) == ("send", "leave")
            for activity, _, _, cycles, phase, expert, tokens, slabs, _ in spans:
                if activity == "multiply":
                    assert (cycles > 0) == (device == "cuda")
                    work[phase, expert] += tokens * slabs
    # A slab is 128 rows, so w13 and w2 both have 2.
    routes = Counter(routing.ids.flatten().tolist())
    assert work == {(phase, e): 2 * n for phase in ("fc1", "fc2") for e, n in routes.items()}


def test_a_refused_trace_leaves_the_layer_as_it_was(layer, device, monkeypatch):
    batch = random_batch(SHAPE, uniform_routing(SHAPE, 4), torch.device(device))
    expected = layer.forward(batch)
    bad = MoEEpTensors(batch.hidden_states.float(), batch.topk_ids, batch.topk_weights)
    with pytest.raises(MoEEpConfigError, match="hidden_states"):
        timeline.trace_call(layer, bad, lambda: None)
    monkeypatch.setattr(timeline, "EVENTS_PER_TRACK", 0)
    with pytest.raises(MoEEpConfigError, match="events_per_track is 0"):
        timeline.trace_call(layer, batch, lambda: None)
    assert torch.equal(layer.forward(batch), expected)


def test_trace_file_and_host_time(tmp_path, device, capsys):
    results, trace = bench(tmp_path, device, "1", "40")
    assert not any("trace" in note for note in results.notes), results.notes
    assert (trace["metadata"]["version"], trace["metadata"]["card"]) == (1, results.card)
    events = trace["traceEvents"]
    assert {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"} == {
        1: "256x128x8x2 bf16 uniform, 1 tokens",
        2: "256x128x8x2 bf16 uniform, 40 tokens",
    }
    threads = {e["tid"]: e for e in events if e["name"] == "thread_name"}
    assert {e["args"]["name"].split()[-1] for e in threads.values()} == set(ROLES[device])
    slices = [e for e in events if e["ph"] == "X"]
    assert all(threads[e["tid"]]["pid"] == e["pid"] and min(e["ts"], e["dur"]) >= 0 for e in slices)
    tiles = [e["args"] for e in slices if e["pid"] == 1 and e["name"] == "multiply"]
    experts = uniform_routing(SHAPE, 1).ids[0].tolist()
    assert {(tile["phase"], tile["expert"], tile["tokens"]) for tile in tiles} == {
        (phase, expert, 1) for phase in ("fc1", "fc2") for expert in experts
    }
    assert all(tile["slabs"] > 0 and ("cycles" in tile) == (device == "cuda") for tile in tiles)

    eager = results.eager_forward
    assert eager.valid_us > 0
    assert eager.replays >= 100
    assert "Eager forward" in capsys.readouterr().out
    assert f"| Eager forward | {eager.us:,.1f} |" in all_tables(tmp_path)


def test_dropped_events_are_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timeline, "EVENTS_PER_TRACK", 4)
    _, trace = bench(tmp_path, "cpu", "8")
    names = [e["args"]["name"] for e in trace["traceEvents"] if e["name"] == "thread_name"]
    assert all(name.endswith("(cut short)") for name in names)
    assert sum(e["ph"] == "X" for e in trace["traceEvents"]) == 3 * len(names)
    assert f"dropped at least {len(names)} events" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--trace", "absent/t"], "folder that exists"),
        (["--trace", "t", "--ranks", "2"], "Drop one"),
        (["--trace", "t", "--routing", "t"], "Name two files"),
    ],
)
def test_bad_arguments_write_nothing(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--device", "cpu", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
