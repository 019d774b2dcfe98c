"""The model beside what others have measured on several GPUs.

python -m bench.published bench/results docs/planning.md

rewrites that page's two tables: the error of the fit, and this comparison. It lists the sources.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from bench.program import Program
from moe_ep import MoEEpConfigError
from moe_ep.bench.results import Results
from moe_ep.console.outputs import check_outputs
from moe_ep.console.terminal import Table, markdown
from moe_ep.core.files import write_text
from moe_ep.planning.calibrate import calibrate
from moe_ep.planning.forecast import Deployment, Scenario
from moe_ep.planning.models import MODELS
from moe_ep.workload.shapes import Shape

_V3, _FLASH, _PRO = (MODELS[f"deepseek-{name}"][0] for name in ("v3", "v4-flash", "v4-pro"))
_H800_LINK_GB_PER_S = 160
_H200_OVER_H100 = 4.8 / 3.35  # Their data sheets' memory bandwidths.


@dataclass(frozen=True)
class Series:
    """Microseconds, for several numbers of GPUs or of tokens."""

    name: str
    unit: str
    points: tuple[int, ...]
    published: tuple[float, ...]
    predicted: list[float]


def compare(constants: dict[str, float]) -> list[Series]:
    """Transfers are set against the time on links of the path that sends the most similar rows."""

    def links(
        name: str,
        published: dict[int, float],
        step: str,
        tokens: int = 128,
        path: tuple[str, str] = ("nixl_ep", "expert_major"),
        shape: Shape = _V3,
        link: float = Deployment.link_gb_per_s,
    ) -> Series:
        sites = (Deployment(gpus, tokens, tokens, link_gb_per_s=link) for gpus in published)
        scenarios = (Scenario(shape, "fp8_block", site) for site in sites)
        predicted = [each.predict(constants, *path)[f"{step}_link_us"] for each in scenarios]
        if path[0] == "nixl_ep":  # It uses the network within a host too, where DeepEP has NVLink.
            near = (Deployment.gpus_per_node - 1) * Deployment.network_gb_per_s / link
            shares = (max(near, gpus - Deployment.gpus_per_node) / (gpus - 1) for gpus in published)
            predicted = [us * share for us, share in zip(predicted, shares, strict=True)]
        return Series(name, "GPUs", tuple(published), tuple(published.values()), predicted)

    h200 = constants | {
        name: constants[name] * _H200_OVER_H100 for name in constants if "bytes_per_s" in name
    }
    batches = (8, 128, 512, 2048, 8192)
    layers = [
        Series(
            f"DeepGEMM, {shape.name}",
            "Tokens",
            batches,
            published,
            [
                Scenario(shape, "fp8_block", Deployment(8, n, n)).predict(h200)["us"]
                for n in batches
            ],
        )
        for shape, published in (
            (_FLASH, (225.0, 265.1, 413.4, 959.1, 3269.0)),
            (_PRO, (636.6, 871.6, 1004.5, 2405.7, 7939.0)),
        )
    ]
    packed = ("nccl_ep", "high_throughput")
    return [
        links(
            "DeepEP, decode dispatch",
            {8: 77, 16: 118, 32: 155, 64: 173, 128: 192, 256: 194},
            "dispatch",
            link=_H800_LINK_GB_PER_S,
        ),
        links(
            "DeepEP, decode combine",
            {8: 114, 16: 195, 32: 273, 64: 314, 128: 369, 256: 360},
            "combine",
            link=_H800_LINK_GB_PER_S,
        ),
        links(
            "DeepEP, prefill dispatch",
            {8: 1810.3, 16: 2481.9, 32: 3680.2, 64: 5071.6},
            "dispatch",
            4096,
            packed,
        ),
        links(
            "DeepEP, prefill combine",
            {8: 962.9, 16: 1863.9, 32: 3565.4, 64: 5922.7},
            "combine",
            4096,
            packed,
        ),
        # It sends an FP8 row for every token and expert. nccl_ep returns as many bytes in bf16 at
        # half the width, once top-k reaches them all.
        links(
            "NCCL all-to-all",
            {8: 699.9, 16: 3213.9, 32: 4225.9, 64: 5418.1, 128: 4972.0},
            "combine",
            path=("nccl_ep", "expert_major"),
            shape=replace(_V3, hidden=_V3.hidden // 2, top_k=32),
        ),
        *layers,
    ]


def published_table(constants: dict[str, float]) -> Table:
    """A row for each series."""
    rows = [
        [
            series.name,
            f"{series.unit} {', '.join(map(str, series.points))}",
            *(", ".join(f"{us:.0f}" for us in row) for row in (series.published, series.predicted)),
            ", ".join(
                f"{ours / theirs:.2f}"
                for ours, theirs in zip(series.predicted, series.published, strict=True)
            ),
        ]
        for series in compare(constants)
    ]
    header = ["Source", "At", "Published µs", "Predicted µs", "Ratio"]
    return Table("Predicted against published", header, rows, labels=5)


def _with_table(page: str, marker: str, table: Table) -> str:
    text, count = re.subn(
        f"(?s)(?<=<!-- {marker} -->\n).*(?=<!-- end of {marker} -->)",
        lambda _: markdown(table) + "\n",
        page,
    )
    if count != 1:
        raise MoEEpConfigError(f"the page has no <!-- {marker} --> section. Give docs/planning.md.")
    return text


def main(argv: list[str] | None = None) -> None:
    """The module's command line."""
    parser = Program("published", __doc__)
    parser.add_argument("results", type=Path, help="a folder of files from moe-ep bench --json")
    parser.add_argument("page", type=Path, help="the Markdown file to rewrite")
    with parser.running(argv) as args:
        files = sorted(args.results.glob("*.json"))
        check_outputs({"the page": args.page}, {f"the result {file}": file for file in files})
        calibration, errors, _ = calibrate([Results.load(file) for file in files])
        page = _with_table(args.page.read_text(encoding="utf-8"), "fit", errors)
        published = published_table(calibration.constants)
        write_text(args.page, _with_table(page, "published", published))


if __name__ == "__main__":
    main()
