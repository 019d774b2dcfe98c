"""The benchmark's peers, its other models, and its ranks as processes. No test asserts a speed."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from bench.page import all_tables
from moe_ep.bench import tables
from moe_ep.bench.checked import Workload
from moe_ep.bench.peers import PEERS, Peer, PeerLayer, grouped_mm, marlin_layout, warm
from moe_ep.bench.peers.problem import Problem
from moe_ep.bench.results import Measurement, Results, Row
from moe_ep.bench.timing import Timer
from moe_ep.cli import main
from moe_ep.reference import E2M1_VALUES, reference_forward
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import MODELS, parse_shape, random_batch, uniform_routing

SHAPE = "160x96x8x2"
COMMON = ["--seconds", "0.001", "--formats", "bf16", "--tokens", "3"]


def bench(folder, *arguments):
    file = folder / "run.json"
    status = main(["bench", "--device", "cpu", *COMMON, "--json", str(file), *map(str, arguments)])
    return status, json.loads(file.read_text())


def test_every_peer_that_does_not_run_says_why(tmp_path, monkeypatch):
    monkeypatch.setitem(PEERS, "absent", Peer("absent", "no-such", "no_such", ("bf16",), False))
    monkeypatch.setitem(PEERS, "broken", Peer("broken", "torch", "no_such", ("bf16",), False))
    status, run = bench(tmp_path, "--shapes", SHAPE)
    assert (status, list(run["peer_versions"])) == (0, ["torch"])
    assert run["rows"][0]["fastest_peer"] == "torch"
    reasons = ["needs a GPU", *3 * ["in bf16: it lacks"], *3 * ["needs a GPU"]]
    reasons += ["not installed", "does not load"]
    for name, reason, note in zip(list(PEERS)[1:], reasons, run["notes"], strict=True):
        assert note.startswith(f"{name} was not run")
        assert reason in note


def test_peers_run_in_the_formats_and_order_chosen(tmp_path, monkeypatch):
    built, build = [], grouped_mm.build
    wider = replace(PEERS["torch"], name="wider", formats=("bf16", "mxfp4", "int4"))
    monkeypatch.setitem(PEERS, "wider", wider)
    monkeypatch.setattr(grouped_mm, "build", lambda p: built.append(p.format.name) or build(p))
    formats = ["--formats", "bf16", "mxfp4", "int4", "mxfp8"]
    peers = ["--peers", "wider:int4", "torch", "wider:bf16,int4"]
    status, run = bench(tmp_path, "--shapes", SHAPE, *formats, *peers)
    assert (status, built) == (0, ["int4", "bf16", "bf16"])
    assert [list(row["peers"]) for row in run["rows"]] == [["torch", "wider"], [], ["wider"], []]
    assert run["notes"][:2] == [
        "wider was not run in mxfp8: it lacks them.",
        "wider was not run in mxfp4: --peers left them out.",
    ]


@pytest.mark.parametrize(
    ("choice", "words"),
    [("cutlass", "from torch, deepgemm"), ("vllm:int4", "from bf16, fp8"), ("vllm:", "format ''")],
)
def test_a_bad_choice_of_peers_is_refused(choice, words, capsys):
    assert main(["bench", "--device", "cpu", "--peers", choice]) == 2
    assert words in capsys.readouterr().err


def test_a_run_that_ends_in_a_peer_keeps_all_our_cells(tmp_path, monkeypatch):
    build = grouped_mm.build

    def ending(problem):
        if problem.shape.name != SHAPE:
            raise KeyboardInterrupt
        return build(problem)

    monkeypatch.setattr(grouped_mm, "build", ending)
    status, run = bench(tmp_path, "--shapes", SHAPE, "64x32x4x2", "32x32x4x2", "--peers", "torch")
    assert (status, run["complete"]) == (130, False)
    assert all(row["us"] and not row["failure"] for row in run["rows"])
    assert [row["fastest_peer"] for row in run["rows"]] == ["torch", None, None]


def test_a_fault_of_the_device_is_not_blamed_on_later_peers(tmp_path, monkeypatch):
    monkeypatch.setattr("moe_ep.bench.peers.run.random_batch", lambda *_: 1 / 0)
    status, run = bench(tmp_path, "--shapes", SHAPE, "64x32x4x2", "--peers", "torch")
    assert (status, [row["peers"] for row in run["rows"]]) == (0, [{}, {}])
    (note,) = run["notes"]
    assert note.startswith(f"No peer was run after torch on {SHAPE} in bf16: ZeroDivisionError")


def test_a_fast_but_wrong_setting_does_not_count(tmp_path, monkeypatch):
    build = grouped_mm.build

    def with_wrong_setting(problem):
        return lambda batch: {"wrong": lambda: batch.hidden_states, **build(problem)(batch)}

    monkeypatch.setattr(grouped_mm, "build", with_wrong_setting)
    peer = bench(tmp_path, "--shapes", SHAPE, "--peers", "torch")[1]["rows"][0]["peers"]["torch"]
    assert peer["failure"] is None
    assert peer["setting"].startswith("default; wrong failed: error")
    options = ["--peers", "torch", "--shapes", SHAPE, "--tokens", "3", "--device", "cpu"]
    assert warm.main([*options, "--jobs", "1"]) == 1


def test_a_large_batch_is_timed_only_in_settings_that_may_win(monkeypatch):
    shape, cpu = parse_shape("32x32x2x1"), torch.device("cpu")
    workload = Workload(shape, FORMATS["bf16"], [uniform_routing(shape, 513)], cpu)
    ((batch, expected),), timer, called = workload.cells, Timer(cpu, 0), {}
    problem = Problem(shape, workload.format, workload.weights, (513,))
    right = grouped_mm.build(problem)(batch)["default"]()
    outputs = {"slow": right, "near": right, "fast": right, "wrong": batch.hidden_states}
    settings = {name: lambda name=name: called.setdefault(name, outputs[name]) for name in outputs}
    monkeypatch.setattr(grouped_mm, "build", lambda _: lambda _: settings)
    assert len(timer.race(list(settings.values()))) == len(called) == 4
    called.clear()
    monkeypatch.setattr(timer, "race", lambda _: [104, 102, 100, 1])
    result = PeerLayer(PEERS["torch"], problem).measure(batch, expected, timer)
    assert (list(called), result.failure) == (["wrong", "fast", "near"], None)


def test_speed_up_is_over_the_fastest_peer_that_passed(tmp_path):
    labels = {"card": "c", "commit": "c", "study": "grid", "shape": "s", "routing": "uniform"}
    sizes = {"hidden": 32, "intermediate": 32, "experts": 1, "top_k": 1, "experts_hit": 1}
    row = Row(**labels, **sizes, format="bf16", tokens=1, floor_us=50, us=100)
    peers = {
        1: {"a": Measurement(400), "b": Measurement(1, failure="wrong")},
        16: {"a": Measurement(300), "b": Measurement(50)},
        128: {"a": Measurement(98), "b": Measurement(99)},
        512: {"a": Measurement(failure="absent"), "flashinfer_12bit": Measurement(1)},
    }
    rows = [replace(row, tokens=tokens, peers=each) for tokens, each in peers.items()]
    results = Results("c", "c", "date", "torch", "command", rows=rows)
    assert tables.speed_up_table(results, "grid", "").rows == [
        ["bf16", "a 2, b 1", "4.00", "0.70", "-", "-", "1.25 (3 of 4)"]
    ]
    assert [line[3:] for line in tables.slower_table(results).rows] == [
        ["b", "16", "100.0", "50.0", "100.0%"]
    ]
    results.save(tmp_path / "run.json")
    assert Results.load(tmp_path / "run.json") == results
    assert "| 300.0 | 50.0 | - | b | 0.50 |" in all_tables(tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_padding_keeps_the_function(name):
    shape, cpu = parse_shape(SHAPE), torch.device("cpu")
    weights = random_weights(shape, FORMATS[name], range(8), cpu)
    padded = Problem(shape, FORMATS[name], weights, ()).in_whole_blocks()
    assert (padded.shape.hidden, padded.shape.intermediate) == (256, 128)
    batch = random_batch(shape, uniform_routing(shape, 4), cpu)
    x, routing = batch.hidden_states, (batch.topk_ids, batch.topk_weights)
    output = reference_forward(padded.weights, torch.nn.functional.pad(x, (0, 96)), *routing)
    torch.testing.assert_close(output[:, :160], reference_forward(weights, x, *routing))


@pytest.fixture
def flashinfer(monkeypatch):
    """The adapter around a package that only records its calls."""
    package = MagicMock()
    for name in ("flashinfer", "flashinfer.moe_ep.shims.sm90"):
        monkeypatch.setitem(sys.modules, name, package)
    spec = importlib.util.find_spec(PEERS["flashinfer"].module)
    adapter = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(adapter)
    return adapter


def small_problem(name, *tokens):
    shape, cpu = parse_shape("288x160x4x2"), torch.device("cpu")
    weights = random_weights(shape, FORMATS[name], range(shape.experts), cpu)
    batches = [random_batch(shape, uniform_routing(shape, count), cpu) for count in tokens]
    return Problem(shape, FORMATS[name], weights, tokens), batches


def test_flashinfer_leaves_no_workspace_or_process_group(flashinfer):
    problem, (few, many) = small_problem("bf16", 1, 129)
    environment, layers = dict(os.environ), flashinfer.theirs.MoEEpLayer.return_value
    prepare = flashinfer.build(problem)
    assert list(prepare(few)) == ["default"]
    assert (layers.destroy.call_count, os.environ["GLOO_SOCKET_IFNAME"]) == (0, "lo")
    assert list(prepare(many)) == ["default", "per_route"]
    assert (layers.destroy.call_count, torch.distributed.get_world_size()) == (1, 1)
    flashinfer.theirs.FleetParams.assert_called_with(4, 129, 512)
    del prepare
    assert (layers.destroy.call_count, torch.distributed.is_initialized()) == (3, False)
    assert os.environ == environment


def test_flashinfer_gets_blocks_of_gate_and_up_in_turn(flashinfer):
    problem, _ = small_problem("fp8_block", 1)
    flashinfer.build(problem)
    codes, scales = flashinfer.push_style_megamoe.Sm90PushWeights.call_args.args
    ours, order = problem.in_whole_blocks().weights, [0, 2, 1, 3]
    blocks = ours.w13.view(torch.uint8).view(4, 4, 128, 384)
    assert torch.equal(codes.view(torch.uint8), blocks[:, order].flatten(1, 2))
    assert torch.equal(scales, ours.w13_scale[:, order])


def test_flashinfer_gets_the_same_mxfp4_weights_with_scales_in_its_range(flashinfer):
    def decode(codes, scales):
        values = torch.tensor(E2M1_VALUES)[codes.flatten(2).long()]
        return values * (scales - 127.0).exp2().repeat_interleave(32, dim=2)

    ours = small_problem("mxfp4_fp8")[0].weights
    codes, scales = ours.w2, ours.w2_scale + torch.arange(4, dtype=torch.uint8)[:, None, None] * 9
    (packed, shifted), factors = flashinfer._mxfp4_matrix(codes, scales)
    assert 127 - 5 <= shifted.min() <= shifted.max() <= 127 + 6
    words = packed.unflatten(2, (-1, 4))
    theirs = decode(torch.cat([words >> 4, words & 15], dim=3), shifted) * factors[:, None, None]
    assert torch.equal(theirs, decode(torch.stack([codes & 15, codes >> 4], dim=3), scales))


def test_flashinfer_refuses_wide_mxfp4_experts_before_it_compiles(flashinfer):
    problem, _ = small_problem("mxfp4_fp8", 1)
    with pytest.raises(ValueError, match="intermediate size of at most 256"):
        flashinfer.build(replace(problem, shape=parse_shape("512x384x4x2")))


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_marlin_gets_each_code_in_the_lane_that_multiplies_it(name):
    problem = small_problem(name)[0].in_whole_blocks()
    ours = problem.weights.w2.view(torch.uint8)
    theirs = marlin_layout.repack(problem)[1].codes.view(torch.uint8)
    if name == "int4":
        ours, theirs = (torch.stack([t & 15, t >> 4], dim=3).flatten(2) for t in (ours, theirs))
        rows, columns = [0, 0, 8, 8, 0, 0, 8, 8], [0, 8, 0, 8, 1, 9, 1, 9]
    else:
        ours = ours.view(torch.int8).int() + 128
        rows, columns = [0, 0, 0, 0, 8, 8, 8, 8], [0, 8, 1, 9, 0, 8, 1, 9]
    tiles = theirs.view(4, 256 // 16, 384 // 64, 32, 4, 8)
    k, n, lane, warp, item = torch.meshgrid(*map(torch.arange, tiles.shape[1:]), indexing="ij")
    row = 64 * n + 16 * warp + lane // 4 + torch.tensor(rows)[item]
    column = 16 * k + 2 * (lane % 4) + torch.tensor(columns)[item]
    assert torch.equal(tiles.int(), ours[:, row, column].int())


def test_glue(device):
    # Triton chooses its interpreter when it is imported, so this takes a process of its own.
    env = {**os.environ, "TRITON_INTERPRET": str(int(device == "cpu"))}
    command = [sys.executable, Path(__file__).with_name("peer_glue.py"), device]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(PEERS)[1:])
def test_an_installed_peer_meets_the_bound(name):
    try:
        importlib.metadata.version(PEERS[name].package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{PEERS[name].package} is not installed")
    options = ["--shapes", "qwen3", "--formats", PEERS[name].formats[-1], "--tokens", "16", "2048"]
    assert warm.main(["--peers", name, *options, "--jobs", "1"]) == 0


def test_other_models_have_a_section(tmp_path, monkeypatch):
    small = replace(parse_shape(SHAPE), name=MODELS[0].name)
    monkeypatch.setattr("moe_ep.cli.bench.parse_shape", lambda _: small)
    status, run = bench(tmp_path, "--shapes", small.name, "--no-peers")
    assert (status, run["rows"][0]["study"]) == (0, "models")
    page = all_tables(tmp_path)
    assert f"| bf16 | {small.name} | moe_ep |" in page.split("### Efficiency on other models")[1]


def test_under_torchrun(tmp_path, device):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--device", device, *COMMON, "40", "--json", tmp_path / "run.json", "--shapes"]
    command = [*launch, "-m", "moe_ep", "bench", *options, "32768x32768x2048x2", SHAPE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.stdout.count("Efficiency with a process for each rank") == 1, result.stderr
    rows = Results.load(tmp_path / "run.json").rows
    assert [(row.ranks, row.tokens) for row in rows] == [(2, 3), (2, 40)] * 2
    assert all(row.failure.startswith("rank 0") and "GB" in row.failure for row in rows[:2])
    assert all(row.valid_us and row.floor_us and 0 < row.error < 1e-2 for row in rows[2:]), rows
    assert (result.returncode, rows[-1].experts_hit) == (1, 8)


def test_options_of_one_process_are_refused_under_a_launcher(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["bench", "--device", "cpu", "--split"]) == 2
    assert "--split is for one process" in capsys.readouterr().err
