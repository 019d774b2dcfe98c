"""No command writes over an input, or replaces a file with that of a failed run."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from bench import page, perplexity
from moe_ep import MoEEpConfigError, MoEEpMegaLayer
from moe_ep.cli import bench as bench_command
from moe_ep.cli import main
from moe_ep.core.files import write_text
from moe_ep.planning import calibrate

BENCH = "bench --device cpu --shapes 32x32x2x1 --formats bf16 --tokens 1 2 --no-peers --commit c"
EARLIER = b"an earlier run"


def bench(*more):
    return main([*BENCH.split(), "--seconds", "0.001", *map(str, more)])


@pytest.fixture(autouse=True)
def no_ceilings(monkeypatch):
    monkeypatch.setattr(bench_command, "_measure_ceilings", lambda *_: None)


@pytest.mark.parametrize("option", ["--json", "--plot", "--trace"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_bench_keeps_its_routing(tmp_path, capsys, option, link):
    routing, output = tmp_path / "routing.png", tmp_path / "other.png"
    save_file({"topk_ids": torch.zeros(2, 1).int(), "topk_weights": torch.ones(2, 1)}, routing)
    before = routing.read_bytes()
    if link:
        link(routing, output)
    assert bench("--routing", routing, option, output if link else routing) == 2
    assert f"{option} and --routing are both" in capsys.readouterr().err
    assert routing.read_bytes() == before


@pytest.mark.parametrize("option", ["--json", "--plot", "--trace"])
def test_a_dash_is_not_taken_for_a_file(tmp_path, capsys, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    assert bench(option, "-") == 2
    assert f"{option} is -, but it cannot write to standard output" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_bench_keeps_its_other_files_apart(tmp_path, capsys, monkeypatch):
    assert bench("--json", tmp_path / "a.png", "--plot", tmp_path / "b/../a.png") == 2
    assert "--plot and --json are both" in capsys.readouterr().err
    monkeypatch.setenv("MOE_EP_KNOB_CACHE", str(tmp_path / "knobs.json"))
    assert bench("--json", tmp_path / "knobs.json") == 2
    assert "the knob cache" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_the_other_programs_keep_their_inputs(tmp_path, capsys, request):
    file = tmp_path / "run.json"
    shutil.copy(request.config.rootpath / "bench/results/h100-routing.json", file)
    before = file.read_bytes()
    assert calibrate.main([str(tmp_path), "--output", str(file)]) == 2
    with pytest.raises(MoEEpConfigError, match="Name two files"):
        page.write_page(tmp_path, file)
    for model, text in (("absent", file), (tmp_path, "absent")):
        with pytest.raises(SystemExit):
            perplexity.main(list(map(str, [model, "--text", text, "--json", file])))
    assert capsys.readouterr().err.count("Name two files") == 3
    assert file.read_bytes() == before


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, 1), (KeyboardInterrupt, 130)])
def test_only_a_run_that_passes_replaces_earlier_files(tmp_path, monkeypatch, error, status):
    files = {option: tmp_path / f"{option}.svg" for option in ("json", "plot", "trace")}
    options = [word for option, file in files.items() for word in (f"--{option}", file)]
    for file in files.values():
        file.write_bytes(EARLIER)
    forward = MoEEpMegaLayer.forward

    def fail_second_cell(layer, batch, *more, **named):
        if len(batch.hidden_states) == 2:
            raise error("the cause")
        return forward(layer, batch, *more, **named)

    with monkeypatch.context() as patch:
        patch.setattr(MoEEpMegaLayer, "forward", fail_second_cell)
        assert bench(*options) == status
    assert [file.read_bytes() for file in files.values()] == [EARLIER] * 3
    kept = json.loads((tmp_path / "json.svg.unfinished-1").read_text())
    assert (kept["rows"][0]["tokens"], kept["rows"][0]["failure"]) == (1, None)

    present = set(tmp_path.iterdir())
    assert bench(*options) == 0
    assert set(tmp_path.iterdir()) == present
    assert json.loads(files["json"].read_text())["complete"]
    assert json.loads(files["trace"].read_text())["traceEvents"]
    assert b"<svg" in files["plot"].read_bytes()


def test_a_file_is_replaced_whole_and_through_its_link(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_bytes(EARLIER)
    file.chmod(0o600)
    link.symlink_to(file)
    with pytest.raises(UnicodeEncodeError):
        write_text(link, "\ud800")
    assert file.read_bytes() == EARLIER
    write_text(link, "new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink() and set(tmp_path.iterdir()) == {file, link}
