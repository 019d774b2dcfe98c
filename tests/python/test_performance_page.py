"""The performance page, from the stored results."""

import json
import re
import shutil
from dataclasses import asdict

import pytest
import torch

from bench import in_place, page
from manual import ROOT
from moe_ep.bench.ceilings import floor_us
from moe_ep.workload.formats import FORMATS
from moe_ep.workload.shapes import Shape

RESULTS = ROOT / "bench" / "results"


def test_the_page_is_that_of_the_results(tmp_path):
    page.main([str(RESULTS), str(tmp_path / "performance.md")])
    text = (tmp_path / "performance.md").read_text(encoding="utf-8")
    assert text == (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert len(text.split()) < 1500


def test_the_floor_counts_no_scales_that_packing_folds_away():
    shape, ids = Shape("one block", 128, 128, 1, 1), torch.zeros(1, 1, dtype=torch.int32)
    codes, block_scales, token = 3 * 128 * 128, 3 * 4, 4 * 128
    floor = floor_us(shape, FORMATS["mxfp8"], ids, 1e6, 1e30)
    assert floor == pytest.approx(codes + block_scales + token)


def test_no_stored_cell_reads_faster_than_the_memory():
    cells = page.all_tables(RESULTS).split("### Cells\n")[1].split("###")[0]
    row = r"^\| \w+ \| (\w+) \| (?:1|16|128) \| .*? \| ([\d.]+)% "
    decode = re.findall(row, cells, re.MULTILINE)
    assert len(decode) > 100
    assert all(
        float(percent) * {"bf16_12bit": 0.77}.get(name, 1) <= 100 for name, percent in decode
    )


def test_weights_in_place_have_a_section(tmp_path, capsys):
    shutil.copy(RESULTS / "h100-routing.json", tmp_path)
    (tmp_path / "in_place").mkdir()
    file, arguments = tmp_path / "in_place" / "a.json", [str(tmp_path), str(tmp_path / "page.md")]
    cells = [asdict(in_place.Cell("s", "bf16", "rows", 16, 100, us)) for us in (100, 121)]
    record = {"version": 1, "card": "A", "commit": "b", "command": "c", "cells": cells}
    file.write_text(json.dumps(record))
    page.main(arguments)
    section = (tmp_path / "page.md").read_text(encoding="utf-8").split("## Weights in place")[1]
    assert "| bf16 | rows | +10.0% (+21.0%) |" in section
    file.write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(SystemExit):
        page.main(arguments)
    assert "its version is 2" in capsys.readouterr().err
