"""The soak, the cost of features and the balance of a trace, each at a small size."""

import json

import pytest
import torch
from safetensors.torch import save_file

from bench import balance, block, costs, hosts, in_place, soak, split_experts
from layer_problem import Problem
from moe_ep.workload.formats import FORMATS
from several_hosts import needs_nixl


@pytest.mark.parametrize("path", ["mega", "split"])
def test_soak(device, path, capsys):
    # Other tests' memory comes and goes in this process, so only the tokens are judged.
    soak.main(["--steps", "12", "--cycles", "1", "--path", path, "--device", device])
    assert capsys.readouterr().out.count(": 0 wrong tokens") == 2


def test_soak_sees_one_wrong_bit_and_a_leak(capsys):
    subject = soak.Subject("mega", FORMATS["bf16"], torch.device("cpu"))
    subject.expected.view(torch.int16)[:, 7] ^= 1
    assert not soak.soak(subject, 3)
    assert ": 0 wrong" not in capsys.readouterr().out
    before = soak.resources(subject.device)
    with open(__file__, encoding="utf-8"):
        assert not soak.report("", 0, 0, soak.growth_since(before, subject.device))


def test_costs(device, tmp_path, capsys):
    path = tmp_path / "costs.json"
    sizes = ["--shape", "128x128x4x2", "--tokens", "4"]
    assert costs.main([*sizes, "--device", device, "--json", str(path)]) == 0
    record = json.loads(path.read_bytes())
    stored = [costs.Cost(**cost) for cost in record["costs"]]
    assert record["version"] == 1
    assert [(cost.path, cost.feature) for cost in stored] == list(costs.FEATURES)
    assert [each["tokens"] for each in record["growth"]] == [4, 40] * 2
    assert costs.Cost(**record["lone_rank"]).tokens == 1
    assert costs.table(stored) in capsys.readouterr().out


def test_the_side_without_load_counting_counts_nothing(device):
    problem = Problem(device, ranks=1)
    layer, (batch,) = problem.layer(), problem.batches([5])
    for counts_load, routes in ((False, 0), (True, 5 * problem.top_k)):
        (call,) = costs._calls([layer], costs.Variant(counts_load=counts_load), batch)
        call()
        assert layer.expert_load().sum() == routes


def test_balance(tmp_path, capsys):
    ids = torch.tensor([[0, 1 + token % 7] for token in range(280)])
    save_file({"hot.topk_ids": ids, "hot.topk_weights": torch.ones(280, 2)}, tmp_path / "routing")
    assert balance.main([str(tmp_path / "routing"), "--ranks", "4"]) == 0
    first, resampled = capsys.readouterr().out.splitlines()
    before, after, *_ = (float(word.strip(";,")) for word in first.split() if "." in word)
    assert "resampled" in resampled
    assert before == pytest.approx((280 + 40) / 140, abs=1e-3)
    assert after < 1.2


def test_in_place(device, tmp_path, capsys):
    path = tmp_path / "in_place.json"
    sizes = ["--shapes", "128x128x4x2", "--tokens", "2"]
    assert in_place.main([*sizes, "--device", device, "--json", str(path)]) == 0
    record = json.loads(path.read_bytes())
    stored = [in_place.Cell(**cell) for cell in record["cells"]]
    assert record["version"] == 1
    assert [cell.format for cell in stored] == ["bf16"] * 3 + ["fp8_block"]
    assert in_place.table(stored) in capsys.readouterr().out


SPLIT_SIZES = ["--shapes", "128x128x4x2", "--ranks", "2", "--tokens", "3", "--max-tokens", "16"]


def test_split_experts(device, tmp_path, capsys):
    path = tmp_path / "split_experts.json"
    assert split_experts.main([*SPLIT_SIZES, "--device", device, "--json", str(path)]) == 0
    record = json.loads(path.read_bytes())
    stored = [split_experts.Cell(**cell) for cell in record["cells"]]
    assert record["version"] == 1
    assert [cell.layout for cell in stored] == ["rank_major", "high_throughput"]
    assert [cell.routes for cell in stored] == [3 * 2] * 2
    assert split_experts.table(stored) in capsys.readouterr().out
    with pytest.raises(SystemExit):
        split_experts.main([*SPLIT_SIZES, "--tokens", "17", "--device", device])
    assert "--tokens is 17, but --max-tokens is 16" in capsys.readouterr().err


def test_split_experts_sees_timed_calls_that_go_wrong(monkeypatch):
    monkeypatch.setattr(split_experts.Kept, "again", lambda kept: kept.context.results.zero_())
    with pytest.raises(RuntimeError, match="other results than in the layer"):
        split_experts.main([*SPLIT_SIZES, "--device", "cpu"])


@needs_nixl
def test_hosts(device, tmp_path):
    path, sizes = tmp_path / "hosts.json", ["--shape", "128x128x4x2", "--tokens", "2", "--sms", "2"]
    assert hosts.main([*sizes, "--calls", "1", "--device", device, "--json", str(path)]) == 0
    (cell,) = json.loads(path.read_bytes())["cells"]
    assert cell["ratio"] == cell["across"] / max(cell["products"], cell["transfers"])


def test_block(tmp_path, capsys):
    path = tmp_path / "block.json"
    sizes = ["--shape", "64x32x4x2", "--tokens", "1", "20"]
    assert block.main([*sizes, "--device", "cpu", "--json", str(path)]) == 0
    stored = [block.Cell(**cell) for cell in json.loads(path.read_bytes())["cells"]]
    assert [cell.tokens for cell in stored] == [1, 20]
    assert block.table(stored) in capsys.readouterr().out
