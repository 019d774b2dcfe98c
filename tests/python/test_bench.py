"""The benchmark's whole path on small shapes. No test asserts a speed."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from bench.page import all_tables, write_page
from moe_ep import MoEEpConfigError, MoEEpMegaLayer, dequantize
from moe_ep.bench import tables
from moe_ep.bench.ceilings import floor_us
from moe_ep.bench.overhead import balanced_routing
from moe_ep.bench.peers import PEERS
from moe_ep.bench.results import Measurement, Results, Row, SplitCell
from moe_ep.bench.timing import Timer
from moe_ep.cli import main
from moe_ep.core.comm.handle import CoreHandle
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import SHAPES

SHAPE = "160x96x8x2"


def bench(folder, *arguments, device="cpu"):
    common = ["--device", device, "--shapes", SHAPE, "--seconds", "0.001", "--commit", "abc123"]
    if "--no-peers" not in arguments:
        common += ["--peers", "torch"]
    status = main(["bench", *common, "--json", str(folder / "run.json"), *map(str, arguments)])
    return status, json.loads((folder / "run.json").read_text())


def test_grid_with_peer_plot_and_page(tmp_path, device, capsys):
    plot = tmp_path / "plot.png"
    status, run = bench(tmp_path, "--tokens", 1, 300, "--plot", plot, device=device)
    assert [row["failure"] for row in run["rows"] if row["failure"]] == []
    assert (status, run["version"], run["complete"]) == (0, 1, True)
    cells = [(row["format"], row["tokens"]) for row in run["rows"]]
    assert cells == [(name, tokens) for name in FORMATS for tokens in (1, 300)]
    assert not any("not measured" in note for note in run["notes"]), run["notes"]
    for row in run["rows"]:
        assert row["commit"] == "abc123"
        assert min(row["us"], row["floor_us"], row["error"]) > 0
        assert list(row["peers"]) == (["torch"] if row["format"] == "bf16" else [])
        assert all(0 < peer["error"] < 1e-2 for peer in row["peers"].values()), row["peers"]
    for layer in run["layers"]:
        assert layer["max_tokens"] == 8192
        assert layer["build_peak"] <= layer["source"] + layer["packed"] + layer["workspace"]
    assert "Efficiency" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
    write_page(tmp_path, tmp_path / "performance.md")
    assert f"| {run['rows'][0]['us']:,.1f} |" in all_tables(tmp_path)
    assert "| fp8_block | " in (tmp_path / "performance.md").read_text()
    assert (tmp_path / "performance.png").exists()


@pytest.mark.parametrize("commit", ["abc123", "def456"])
def test_a_later_run_without_peers_replaces_only_another_commit(tmp_path, commit):
    _, run = bench(tmp_path, "--formats", "bf16", "--tokens", 4)
    row = run["rows"][0] | {"commit": commit, "us": 987654.0, "peers": {}}
    (tmp_path / "later.json").write_text(json.dumps(run | {"date": "9999", "rows": [row]}))
    page = all_tables(tmp_path)
    replaced = commit != run["commit"]
    assert ("987,654.0" in page) == replaced
    assert ("Speed-up over the fastest peer" in page) != replaced
    write_page(tmp_path, tmp_path / "page.md")
    assert "Speed-up over the fastest peer" in (tmp_path / "page.md").read_text()


def test_another_activation_has_rows_of_its_own(tmp_path):
    status, run = bench(tmp_path, "--formats", "bf16", "--tokens", 4, "--activation", "relu2")
    assert status == 0
    assert [(row["format"], row["peers"]) for row in run["rows"]] == [("bf16+relu2", {})]


def test_ranks_against_one_rank(tmp_path, device):
    options = ["--formats", "fp8_block", "nvfp4", "--activation", "swiglu_oai"]
    status, run = bench(tmp_path, "--ranks", 4, "--tokens", 1, 16, *options, device=device)
    assert status == 0, run["overheads"]
    assert [(cell["ranks"], cell["tokens"]) for cell in run["overheads"]] == [(4, 16)] * 2
    assert all(cell[side]["error"] > 0 for cell in run["overheads"] for side in ("one", "many"))
    assert run["notes"] == ["1 tokens were not run on 4 ranks: they do not divide."]


def test_split_path(tmp_path, device):
    layouts = ["expert_major", "high_throughput"]
    options = ["--formats", "fp8_block", "--tokens", 1, 16, "--layouts", *layouts]
    status, run = bench(tmp_path, "--split", *options, device=device)
    results = Results.load(tmp_path / "run.json")
    assert (status, run["complete"], tables.failures(results)) == (0, True, [])
    cells = [(cell.layout, cell.tokens) for cell in results.splits]
    assert cells == [(layout, tokens) for layout in layouts for tokens in (1, 16)]
    assert [cell.mega.us for cell in results.splits] == [row.us for row in results.rows] * 2
    assert all(0 < cell.split.error < 7e-2 for cell in results.splits)
    by_expert, by_rank = results.transfers
    assert by_expert.rows == 8 * by_expert.tokens * by_expert.top_k
    assert 8 * by_rank.tokens < by_rank.rows < 8 * by_rank.tokens * by_rank.top_k
    page = all_tables(tmp_path)
    assert f"| {by_rank.dispatch.us:,.1f} | {by_rank.copy.us:,.1f} |" in page
    assert f"| {results.splits[0].mega.us:,.1f} | {results.splits[0].split.us:,.1f} |" in page


def test_a_wrong_round_trip_fails_both_calls(tmp_path, monkeypatch):
    combine = CoreHandle.combine
    monkeypatch.setattr(CoreHandle, "combine", lambda *arguments: combine(*arguments).x.mul_(1.1))
    status, run = bench(tmp_path, "--split", "--shapes")
    assert (status, run["rows"]) == (1, [])
    failures = [t[call]["failure"] for t in run["transfers"] for call in ("dispatch", "combine")]
    assert ["past the bound" in failure for failure in failures] == [True] * 4


def test_split_summary_is_a_geometric_mean_of_the_cells_that_passed():
    times = [(1, Measurement(20)), (16, Measurement(80)), (128, Measurement(5, failure="wrong"))]
    cells = [SplitCell("s", "bf16", n, "rank_major", Measurement(10), split) for n, split in times]
    results = Results("c", "c", "date", "torch", "command", splits=cells)
    figures = ["2.00", "8.00 (1 of 2)", "-", "-", "4.00 (2 of 3)"]
    assert tables.split_summary_table(results).rows[-1] == ["rank_major", "all", *figures]
    assert not results.passed


def test_every_trace_runs_beside_uniform_and_names_stay_text(tmp_path, capsys):
    names = ["$\\bad{$ [red]|", "hot"]
    traces = {f"{name}.topk_ids": torch.tensor([[0, 15, -1]] * 20) for name in names}
    traces |= {f"{name}.topk_weights": torch.ones(20, 3) for name in names}
    save_file(traces, tmp_path / "traces")
    options = ["--shapes", "--formats", "bf16", "--tokens", 16, 32]
    status, run = bench(tmp_path, *options, "--routing", tmp_path / "traces")
    assert status == 0
    cells = [(row["routing"], row["tokens"]) for row in run["rows"]]
    assert cells == [("uniform", 16), ("uniform", 32), (names[0], 16), ("hot", 16)]
    assert {(row["experts"], row["top_k"]) for row in run["rows"]} == {(16, 3)}
    assert run["rows"][-1]["experts_hit"] == 2
    assert not any(row["peers"]["torch"]["failure"] for row in run["rows"])
    assert names[0] in capsys.readouterr().out
    assert r"| \$\\bad{\$ \[red\]\| |" in all_tables(tmp_path)


def test_failures_cost_no_other_cell(tmp_path, monkeypatch):
    forward = MoEEpMegaLayer.forward

    def faulty(layer, batch):
        if batch.num_tokens == 2:
            raise RuntimeError("broken call")
        return forward(layer, batch) * {3: 1.1, 4: float("nan")}.get(batch.num_tokens, 1)

    monkeypatch.setattr(MoEEpMegaLayer, "forward", faulty)
    monkeypatch.setattr(f"{PEERS['torch'].module}.build", lambda _: 1 / 0)
    shapes = ["--shapes", "32768x32768x4096x2", SHAPE]
    status, run = bench(tmp_path, *shapes, "--formats", "bf16", "--tokens", 2, 3, 4, 5)
    assert status == 1
    failures = [row["failure"] for row in run["rows"]]
    expected = ["GB"] * 4 + ["broken call", "past the bound", "not finite"]
    assert all(words in failure for words, failure in zip(expected, failures[:-1], strict=True))
    assert failures[-1] is None
    assert "ZeroDivisionError" in run["rows"][-1]["peers"]["torch"]["failure"]


def test_a_run_that_is_cut_off_keeps_its_rows(tmp_path, monkeypatch):
    forward = MoEEpMegaLayer.forward

    def interrupted(layer, batch):
        if batch.num_tokens == 3:
            raise KeyboardInterrupt
        return forward(layer, batch)

    monkeypatch.setattr(MoEEpMegaLayer, "forward", interrupted)
    status, run = bench(tmp_path, "--tokens", 1, 2, 3, "--no-peers")
    assert (status, run["complete"]) == (130, False)
    assert [(row["tokens"], row["peers"]) for row in run["rows"]] == [(1, {}), (2, {})]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--json", "absent/run.json"], "folder that exists"),
        (["--plot", "plot.doc"], ".png"),
        (["--ranks", "3", "--tokens", "3"], "do not divide among 3"),
        (["--layouts", "rank_major"], "Add --split"),
        (["--shapes"], "no cell to run"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(arguments, words, capsys):
    assert main(["bench", "--device", "cpu", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_floor_counts_experts_hit_scales_and_tokens():
    shape, ids = SHAPES["gptoss"], torch.tensor([[0, 5, 5, -1]])
    size = 2 * 3 * (2880 * 2880 + 4 * 23 * 23) + 2 * 2 * 2880
    assert floor_us(shape, FORMATS["fp8_block"], ids, 1e6, 1e30) == pytest.approx(size)
    assert floor_us(shape, FORMATS["bf16"], ids, 1e30, 1e6) == pytest.approx(6 * 3 * 2880 * 2880)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("bf16", 2 * 3 * 2880**2),
        ("fp8_tensor", 3 * (2880**2 + 4)),
        ("mxfp8", 3 * 2880 * (2880 + 90)),
        ("mxfp4_fp8", 3 * 2880 * (1440 + 90)),
        ("mxfp4", 3 * 2880 * (1440 + 90)),
        ("nvfp4", 3 * (2880 * (1440 + 180) + 4)),
        ("int4", 3 * 2880 * (1440 + 2 * 90)),
        ("int4_fp8", 3 * 2880 * (1440 + 2 * 23)),
    ],
)
def test_expert_bytes_are_a_checkpoints(name, size):
    assert FORMATS[name].expert_bytes(SHAPES["gptoss"]) == size


def test_floor_without_a_gate():
    shape, ids = replace(SHAPES["gptoss"], activation="relu2"), torch.tensor([[0]])
    assert floor_us(shape, FORMATS["bf16"], ids, 1e30, 1e6) == pytest.approx(4 * 2880**2)
    assert FORMATS["bf16"].expert_bytes(shape) == 4 * 2880**2


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_are_of_unit_gain_and_the_same_on_any_rank(name, device):
    shape = replace(SHAPES["small"], hidden=160, intermediate=288)
    every, last = (
        dequantize(random_weights(shape, FORMATS[name], experts, torch.device(device)))
        for experts in (range(8), range(7, 8))
    )
    assert torch.equal(every.w13[7:], last.w13)
    assert not torch.equal(every.w13[0], every.w13[1])
    assert 0.7 < every.w13.std() * 160**0.5 < 1.4
    assert 0.7 < every.w2.std() * 288**0.5 < 1.4


def test_balanced_routing_loads_every_rank_alike():
    counts = balanced_routing(SHAPES["qwen3"], 16, 8).ids.flatten().bincount(minlength=128)
    assert counts.view(8, 16).sum(dim=1).tolist() == [16] * 8
    assert len((counts.view(8, 16) > 0).sum(dim=1).unique()) == 1


def test_summaries_and_stored_versions(tmp_path):
    labels = {"card": "c", "commit": "c", "study": "grid", "shape": "s", "routing": "uniform"}
    sizes = {"hidden": 32, "intermediate": 32, "experts": 1, "top_k": 1, "experts_hit": 1}
    row = Row(**labels, **sizes, format="bf16", tokens=1, floor_us=100)
    times = [(1, 110), (1, 130), (16, 100), (128, 400), (2048, 200)]
    rows = [replace(row, tokens=tokens, us=us) for tokens, us in times]
    rows.append(replace(row, tokens=8192, us=1, failure="wrong", peers={"p": Measurement(125)}))
    results = Results("c", "c", "date", "torch", "command", rows=rows)
    assert [line[2:] for line in tables.summary_table(results, "grid", "").rows] == [
        ["moe_ep", "floor + 20 µs", "50.0%", "-", "50.0% (1 of 2)"],
        ["p", "-", "-", "-", "80.0% (1 of 2)"],
    ]
    file = tmp_path / "run.json"
    results.save(file)
    assert Results.load(file) == results
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(MoEEpConfigError, match="version is 2"):
        Results.load(file)


def test_many_tokens_are_timed_once_a_gpus_clock_has_settled(device):
    timer, runs = Timer(torch.device(device), seconds=0.001), torch.zeros(1, device=device)

    def count(tokens):
        runs.zero_()
        timing = timer.measure([lambda: runs.add_(1).clone()], tokens=tokens, pilot_us=1000)
        assert timing.replays == 10
        return runs.item()

    assert count(513) - count(512) == (200 if device == "cuda" else 0)
