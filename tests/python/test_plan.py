"""`moe-ep plan` and its calibration. No test here reads the stored measurements' values."""

import json
import re
from dataclasses import replace

import pytest
import torch

from bench import published
from moe_ep import available_backends, run_ranks
from moe_ep.bench.results import Measurement, Overhead, Results, Row, SplitCell, Transfer
from moe_ep.cli import main
from moe_ep.planning import calibrate
from moe_ep.planning.forecast import Calibration, Deployment, Scenario
from moe_ep.planning.models import MODELS
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import Shape, build_layer, uniform_routing
from several_hosts import needs_nixl, run_on_hosts

CONSTANTS = {
    "launch_us": 20,
    "read_bytes_per_s": 2e12,
    "result_bytes_per_s": 1e12,
    "padding_rows": 16,
    "overlap": 4,
    "step_us": 4,
    "meeting_us": 5,
    "copy_bytes_per_s": 1.5e12,
    "mega_sync_us": 11,
} | {f"{name}_flop_per_s": 5e14 for name, each in FORMATS.items() if not each.like}
V3 = Shape("", 7168, 2048, 256, 8)
LAYOUTS = ("expert_major", "rank_major", "high_throughput")


@pytest.fixture
def plan(capsys, tmp_path):
    Calibration("Card", "abc", CONSTANTS).save(tmp_path / "card.json")

    def call(options, *more):
        arguments = ["plan", "--calibration", tmp_path / "card.json", *options.split(), *more]
        try:
            status = main(map(str, arguments))
        except SystemExit as exit:
            status = exit.code
        output, error = capsys.readouterr()
        return status, json.loads(output) if "--json" in options else output, error

    return call


def predict(shape, name, *path, **deployment):
    site = Deployment(**{"max_tokens": deployment["tokens"]} | deployment)
    return Scenario(shape, name, site).predict(CONSTANTS, *path)


@pytest.mark.parametrize(
    ("name", "activation", "path"),
    [
        # A plan counts INT4 with bf16 activations in groups of 32.
        *((name, "swiglu", ()) for name in FORMATS if name != "int4_zeros"),
        ("mxfp4", "swiglu_oai", ()),
        ("nvfp4", "relu2", ()),
        *((name, "swiglu", ("peer", each)) for name in ("bf16", "fp8_block") for each in LAYOUTS),
        ("bf16", "swiglu", ("nixl_ep", "expert_major")),
        ("fp8_block", "swiglu", ("nixl_ep", "high_throughput")),
    ],
)
def test_memory_is_that_of_a_built_layer(device, name, activation, path):
    if path and path[0] not in available_backends():
        pytest.skip(f"the library of {path[0]} is not installed")
    shape, weight_format = Shape("", 256, 128, 6, 3, activation), FORMATS[name]
    weights = random_weights(shape, weight_format, range(3), torch.device(device))

    def describe(bootstrap):
        layer = build_layer(
            bootstrap, shape, weights, 37, (), *path, activation_format=weight_format.activations
        )
        facts = layer.describe()
        layer.destroy()
        return facts

    built = run_ranks(describe, 2, device)[0]
    predicted = predict(shape, name, *path, gpus=2, tokens=5, max_tokens=37, layers=7)
    keys = ("packed_weight_bytes", "workspace_bytes", "fleet_bytes")
    packed, workspace, fleet = (built.get(key, 0) for key in keys)
    assert [predicted[key] for key in keys] == [packed, workspace, fleet]
    assert predicted["total_bytes"] == 7 * packed + workspace + fleet


@needs_nixl
@pytest.mark.parametrize(
    ("hosts", "capacity"), [("aabb", 37), ("aaab", 3000), ("aab", 37), ("aaa", 37)]
)
def test_memory_across_hosts_is_that_of_a_built_layer(hosts, capacity):
    shape = Shape("", 256, 128, 8, 3)

    def describe(bootstrap):
        share = torch.arange(8).tensor_split(len(hosts))[bootstrap.rank].tolist()
        weights = random_weights(shape, FORMATS["fp8_block"], share, torch.device("cpu"))
        return build_layer(bootstrap, shape, weights, capacity).describe()

    built = run_on_hosts(describe, hosts, "cpu")
    site = {"gpus": len(hosts), "gpus_per_node": hosts.count("a"), "max_tokens": capacity}
    predicted = predict(shape, "fp8_block", tokens=5, **site)
    for key in ("workspace_bytes", "packed_weight_bytes"):
        assert predicted[key] == max(facts[key] for facts in built)


@pytest.mark.parametrize("gpus", [24, 40, 200])
def test_uneven_shares_follow_sampled_routing(gpus):
    tokens = 8192
    shares = torch.arange(V3.experts).tensor_split(gpus)
    node_of = torch.cat([torch.full_like(share, rank // 8) for rank, share in enumerate(shares)])
    nodes = node_of[uniform_routing(V3, tokens).ids.long()]
    visits = sum((nodes == other).any(1).sum().item() for other in range(node_of[-1]))
    found = predict(V3, "bf16", gpus=gpus, tokens=tokens)
    assert found["combine_network_bytes"] == pytest.approx(2 * V3.hidden * visits, rel=0.02)
    routes = gpus * tokens * V3.top_k * len(shares[0]) / V3.experts
    assert found["experts_us"] == pytest.approx(
        routes * 6 * V3.hidden * V3.intermediate / 5e8, rel=0.15
    )


def test_only_the_mega_path_takes_uneven_shares(plan):
    status, output, _ = plan("--model deepseek-v3 --gpus 24")
    assert status == 0
    assert "Recommended: mega" in output
    assert "Each needs a number of GPUs that divides the 256 experts" in " ".join(output.split())


@pytest.mark.parametrize(("gpus", "per_node"), [(4, 8), (8, 8), (32, 8), (16, 6)])
def test_link_times_follow_sampled_routing(gpus, per_node):
    tokens = 4096
    holders = uniform_routing(V3, tokens).ids.long() // (V3.experts // gpus)
    routes = torch.zeros(tokens, gpus).scatter_add_(1, holders, torch.ones(holders.shape))
    node = torch.arange(gpus) // per_node

    def link_us(rows):  # Of the last rank, whose node is the emptiest.
        near, far = rows[:, :-1][:, node[:-1] == node[-1]].sum(), rows[:, node != node[-1]].sum()
        return pytest.approx(2 * V3.hidden * max(near / 100e3, far / 10e3).item(), rel=0.04)

    site = {"gpus": gpus, "gpus_per_node": per_node, "tokens": tokens}
    site |= {"link_gb_per_s": 100, "network_gb_per_s": 10}
    for path, rows in (
        (("nccl_ep", "high_throughput"), routes.clamp(max=1)),
        (("nccl_ep", "rank_major"), torch.ones_like(routes)),
        (("nccl_ep", "expert_major"), torch.full_like(routes, V3.top_k)),
    ):
        found = predict(V3, "bf16", *path, **site)
        assert found["dispatch_link_us"] == link_us(rows.clamp(max=1)), path
        assert found["combine_link_us"] == link_us(rows), path
    found = predict(V3, "bf16", "nixl_ep", "expert_major", **site)
    far_us = 2 * V3.hidden * routes[:, :-1].sum().item() / 10e3
    assert found["combine_link_us"] == pytest.approx(far_us, rel=0.04)
    found = predict(V3, "bf16", **site)
    if gpus > per_node:
        visits = sum(routes[:, node == other].any(1).sum().item() for other in range(node[-1]))
        assert found["combine_network_bytes"] == pytest.approx(2 * V3.hidden * visits, rel=0.02)
    else:
        pulls = 2 * gpus > V3.top_k
        assert found["dispatch_link_us"] == link_us(routes if pulls else routes.clamp(max=1))
        assert found["combine_link_us"] == link_us(routes)
        travels_us = found["combine_link_us"] + pulls * found["dispatch_link_us"]
        assert found["combine_us"] < travels_us / 2


@pytest.mark.parametrize("tokens", [1, 4, 16])
def test_decode_waits_for_the_rank_with_the_most_experts_hit(tokens):
    ids = uniform_routing(V3, 100 * 8 * tokens).ids.long().view(100, -1)
    hit = torch.zeros(100, V3.experts).scatter_(1, ids, 1).view(100, 8, -1).sum(dim=2)
    read_us = hit.amax(dim=1).mean().item() * 6 * V3.hidden * V3.intermediate / 2e6
    found = predict(V3, "bf16", gpus=8, tokens=tokens)
    assert found["experts_us"] == pytest.approx(20 + read_us, rel=0.04)


def test_imbalance_lengthens_a_prefill():
    even, skewed = (predict(V3, "bf16", gpus=8, tokens=8192, imbalance=x) for x in (1, 1.5))
    assert skewed["experts_us"] / even["experts_us"] == pytest.approx(1.5, rel=0.02)


def test_link_times_are_near_published_decode_and_all_to_all_times():
    for series in published.compare(CONSTANTS):
        if "decode" in series.name or "NCCL" in series.name:
            # Beyond one node, bytes are most of these times, and never more than all.
            pairs = list(zip(series.predicted, series.published, strict=True))[1:]
            assert all(0.6 < ours / theirs < 1.05 for ours, theirs in pairs), series


def test_recommendations_respect_reach_and_ranks(plan):
    status, report, _ = plan("--model deepseek-v3 --gpus 8 64 256 --tokens 128 --memory 141 --json")
    assert (status, report["predicted"], report["format"]) == (0, True, "fp8_block")
    one_node, *clusters = report["plans"]
    assert one_node["recommended"]["backend"] == "mega"
    for each in clusters:
        blocked = [path["backend"] for path in each["paths"] if "obstacle" in path]
        assert blocked == ["peer", "peer", "peer"]
        assert each["recommended"]["us"] == min(path.get("us", 1e99) for path in each["paths"])
        assert each["recommended_for_graphs"] == each["recommended"]
    _, output, _ = plan("--model deepseek-v3 --gpus 64 128 --gpus-per-node 128")
    small, large = output.split("Predicted for ")[1:]
    assert "Cannot run" not in small
    assert "Cannot run: mega, peer expert_major" in large
    assert "at most 64 ranks" in large


def test_a_deployment_that_no_path_runs_on_is_explained(plan):
    status, output, _ = plan("--model deepseek-v3 --gpus 72 64 --gpus-per-node 72")
    blocked, able = output.split("Predicted for ")[1:]
    assert status == 1
    assert "at most 64 ranks" in blocked
    assert "No path can run" in blocked
    assert "Recommended: mega" in able


def test_memory_decides_what_is_recommended(plan):
    options = "--model deepseek-v3 --gpus 32 --tokens 1 --max-tokens 32768 --layers 8 --memory"
    roomy, tight = (plan(f"{options} {gb} --json")[1]["plans"][0] for gb in (1000, 40))
    assert roomy["paths"][0]["total_bytes"] > 40e9 > tight["paths"][0]["total_bytes"]
    assert tight["recommended"]["layout"] == tight["paths"][0]["layout"]
    status, output, _ = plan(f"{options} 1")
    assert status == 1
    assert "No path fits in 1 GB" in output
    assert "Recommended" not in output


def test_every_known_model_gets_a_labelled_plan_from_the_shipped_constants(capsys):
    for name in MODELS:
        assert main(["plan", "--model", name.upper(), "--gpus", "8", "--memory", "400"]) == 0
        output = capsys.readouterr().out
        assert output.startswith("Predicted, not measured")
        assert "Recommended: " in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_the_plan_of_its_name(plan, tmp_path, encoding):
    config = {"hidden_size": 7168, "moe_intermediate_size": 2048, "n_routed_experts": 256}
    config["num_experts_per_tok"] = 8
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    files = tmp_path / "config.json", tmp_path / "my [bold] copy.json"
    for file in files:
        file.write_text(json.dumps(config), encoding=encoding)
    expected = plan("--model deepseek-v3 --layers 1 --json")[1]["plans"]
    for model in (tmp_path, *files):
        assert plan("--json --model", model)[1]["plans"] == expected
    assert plan("--shape 7168x2048x256x8 --format fp8_block --json")[1]["plans"] == expected
    assert "my [bold] copy.json in fp8_block" in plan("--model", files[1])[1]
    files[0].write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    assert "'awq', which does not tell" in plan("--model", tmp_path)[2]
    assert plan("--format int4 --model", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "--model --shape is required"),
        ("--model deepseek", "deepseek-v3, "),
        ("--model no/config.json", "neither a file"),
        ("--model /no/folder", "no such folder"),
        ("--model /dev/null", "this is a file"),
        ("--shape dsv3", "one rank's experts"),
        ("--shape 100x64x8x2", "multiples of 32"),
        ("--shape 65536x64x8x2", "token_hidden_size is 65536"),
        ("--model glm-5 --gpus 0", "from 1 to 256"),
        ("--model glm-5 --gpus 512", "from 1 to 256"),
        ("--model glm-5 --tokens 0", "from 1 to 131072"),
        ("--model glm-5 --tokens 9 --max-tokens 8", "--tokens is 9, but --max-tokens is 8"),
        ("--model glm-5 --link 0", "--link: '0' is not a number from"),
        ("--model glm-5 --network nan", "--network: 'nan' is not"),
        ("--model glm-5 --imbalance 0.5", "from 1 to"),
        ("--model glm-5 --calibration /dev/null", "/dev/null is not a calibration"),
    ],
)
def test_bad_input(plan, options, words):
    status, output, error = plan(options)
    assert (status, output) == (2, "")
    assert words in error


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "its version is 2"),
        ({"constants": CONSTANTS | {"overlap": 0}}, "overlap is 0"),
        ({"constants": {}}, "launch_us"),
    ],
)
def test_bad_calibration(plan, tmp_path, change, words):
    file = tmp_path / "card.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    status, _, error = plan("--model glm-5")
    assert status == 2
    assert words in error


def made_up_results():
    """What a card with CONSTANTS would measure in bf16, by the formulas of docs/planning.md."""
    run = Results("Card", "abc", "", "", "")
    for hidden, inner, experts, top_k in ((2048, 768, 128, 8), (4096, 14336, 8, 2)):
        for tokens in (1, 16, 128, 1024, 4096, 8192):
            hit, routes = experts * (1 - (1 - top_k / experts) ** tokens), tokens * top_k
            read, multiply = (
                6 * hidden * inner * n for n in (hit / 2e6, (routes + 16 * hit) / 5e8)
            )
            results_us = 2 * hidden * routes / 1e6
            us = 20 + (read**4 + multiply**4) ** 0.25 + results_us
            cell = {"shape": str(hidden), "format": "bf16", "tokens": tokens}
            sizes = {"hidden": hidden, "intermediate": inner, "experts": experts, "top_k": top_k}
            labels = {"card": "Card", "commit": "abc", "study": "grid", "routing": "uniform"}
            run.rows.append(Row(us, **cell, **sizes, **labels, experts_hit=0, floor_us=None))
            split = us - results_us / 2 + 2 * (4 + 2 * hidden * (tokens + routes) / 1.5e6)
            times = Measurement(us), Measurement(split)
            run.splits.append(SplitCell(*cell.values(), "expert_major", *times))
    step = Measurement(4 + 2 * 5 + 2 * 128 * 8 * (16 + 64) / 1.5e6)
    run.transfers.append(Transfer("expert_major", 8, 16, 128, 32, 4, 512, step, step, step))
    run.overheads.append(Overhead("", "bf16", 128, 4, Measurement(100), Measurement(111)))
    run.rows.append(replace(run.rows[0], us=1e6, failure="wrong"))
    return run


def test_calibration_finds_a_cards_constants(tmp_path, capsys, request, monkeypatch):
    shipped = {name: 1.4 * value for name, value in CONSTANTS.items()}
    monkeypatch.setattr(calibrate, "SHIPPED", tmp_path / "shipped.json")
    monkeypatch.setattr(calibrate, "_PULL", 1e-9)  # These cells have no noise.
    Calibration("Other", "", shipped).save(calibrate.SHIPPED)
    (tmp_path / "results").mkdir()
    made_up_results().save(tmp_path / "results" / "run.json")
    page, output = tmp_path / "page.md", tmp_path / "card.json"
    manual = (request.config.rootpath / "docs" / "planning.md").read_text(encoding="utf-8")
    page.write_text(manual, encoding="utf-8")
    arguments = [tmp_path / "results", "--output", output]
    assert calibrate.main(list(map(str, arguments))) == 0
    published.main([str(tmp_path / "results"), str(page)])
    kept = {name: shipped[name] for name in CONSTANTS if "flop" in name and "bf16" not in name}
    assert Calibration.load(output).constants == pytest.approx(CONSTANTS | kept, rel=0.01)
    printed = capsys.readouterr().out
    assert printed.count("not measured") == len(kept)
    rewritten = page.read_text(encoding="utf-8")
    for text in (printed, rewritten):
        assert re.search(r"\| Mega layer, prefill \| 4( \| 0\.\d%){3} \|", text)
    assert rewritten.count("\n## ") == manual.count("\n## ")


def test_calibration_refuses_no_results_and_mixed_cards(tmp_path, capsys):
    assert calibrate.main([str(tmp_path)]) == 2
    assert "0 timed cells" in capsys.readouterr().err
    for card in ("A", "B"):
        replace(made_up_results(), card=card).save(tmp_path / f"{card}.json")
    assert calibrate.main([str(tmp_path)]) == 2
    assert "from A, B" in capsys.readouterr().err
