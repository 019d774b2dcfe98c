"""Writes the performance page and its plot from stored results, or prints all their tables.

python -m bench.page bench/results docs/performance.md
python -m bench.page bench/results --tables
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench import in_place
from bench.page_link import link_section
from bench.page_plot import save_plot
from bench.program import Program
from moe_ep import MoEEpConfigError
from moe_ep.bench import ceilings, tables, timing
from moe_ep.bench.checked import CHECKED_TOKENS
from moe_ep.bench.grid import MAX_TOKENS
from moe_ep.bench.results import Results, Row
from moe_ep.console.outputs import check_outputs
from moe_ep.console.terminal import Table, markdown, markdown_text
from moe_ep.core.files import write_text
from moe_ep.workload.formats import FORMATS
from moe_ep.workload.shapes import Shape

_INTRODUCTION = """\
# Performance

**Efficiency** is the **floor**, which is the time that the GPU needs to read the weights or to
multiply them, divided by the measured time. Decode is 16 and 128 tokens, middle is 512, and prefill
is 2,048 and 8,192. Figures are geometric means over five [shapes](cli.md#shapes), `dsv3` to
`gptoss`. For one token they are the mean time above the floor.
[`moe-ep bench`](cli.md#moe-ep-bench) measures your GPU.
"""

_METHOD = f"""\
## Method

**Time** is that of the whole `forward`, from bf16 tokens and routing to the bf16 output, with
random data and uniform routing. One layer, built for {MAX_TOKENS:,} tokens, serves every count. A
figure is the median of {timing.MIN_REPLAYS} to {timing.MAX_REPLAYS} replays of a CUDA graph, each
after a read of {timing.FLUSH_L2_SIZES} times the L2 cache's size. At prefill the power limit sets
the clock, so calls of over {timing.MOST_UNSETTLED_TOKENS} tokens follow a {timing.PAUSE_S} s pause
and about {timing.SETTLING_S} s of untimed replays.

**The floor** is the larger of two times, whose rates each run measures:

- The tokens in and out, and the codes and scales of the experts that were hit, at the rate of the
  faster of two streaming reads. MXFP8 counts as block FP8, since packing folds its scales away, and
  `bf16_12bit` counts as bf16.
- `6 * tokens * top_k * hidden * intermediate` operations, at the rate that cuBLAS sustains on
  random square matrices of size {ceilings.MATRIX_SIZE:,} in the activations' type.

**Every timed output is checked** against float64 on the dequantised weights: up to {CHECKED_TOKENS}
tokens are compared, and all must be finite. A time that fails is left out, and its table says so.

**A [peer](cli.md#peers)** is another library, run as a whole layer with the same weights, tokens,
check and timing, in its fastest setting. Around the GEMMs of `deepgemm`, `humming`, `marlin` and
`vllm`, our Triton kernels sort, quantise, activate and combine.

## Other measurements

`bench/page.py` generates this page from `bench/results/`.
`python -m bench.page bench/results --tables` prints every cell and command, with other models,
recorded routing, ranks that share a GPU, the split path, the host's time and memory.
"""


def _floors_us(run: Results, row: Row) -> tuple[float, float] | None:
    """The times to read and to multiply, for a lone rank whose run has measured both rates."""
    name, _, activation = row.format.partition("+")
    weight_format = FORMATS.get(name)
    rate = weight_format and run.matrix_flop_per_s.get(weight_format.activations)
    if not (weight_format and rate and run.read_bytes_per_s) or row.ranks > 1:
        return None
    sizes = row.hidden, row.intermediate, row.experts, row.top_k
    shape = Shape(row.shape, *sizes, activation or "swiglu")
    size = ceilings.bytes_moved(shape, weight_format, row.experts_hit, row.tokens)
    flops = ceilings.flops(shape, row.tokens * row.top_k)
    return size / max(run.read_bytes_per_s.values()) * 1e6, flops / rate * 1e6


def _with_current_floor(run: Results) -> Results:
    """The floor of an older file counts scales that no kernel reads. The times stay as measured."""
    for row in run.rows:
        if row.floor_us and (floors := _floors_us(run, row)):
            row.floor_us = min(row.floor_us, max(floors))
    return run


def _over_the_floor(runs: list[Results], rows: list[Row]) -> Iterator[str]:
    """A sentence for each measured rate that some of the cells beat."""
    causes = "read faster than the streaming read", "multiply faster than the cuBLAS call"
    past = [
        (floors.index(max(floors)), row.tokens, found)
        for run in runs
        for row in run.rows
        if (found := tables.efficiency(row) or 0) > 1 and row in rows
        if (floors := _floors_us(run, row))
    ]
    for index, cause in enumerate(causes):
        if cells := [cell for cell in past if cell[0] == index]:
            _, tokens, efficiencies = zip(*cells, strict=True)
            yield (
                f"{len(cells)} of {len(rows)} cells are over 100%, by up to "
                f"{max(efficiencies) - 1:.0%}: at {min(tokens):,} tokens or more, they {cause} "
                "that sets their floor.\n"
            )


def _runs_by_card(folder: Path) -> list[list[Results]]:
    runs = sorted(map(Results.load, sorted(folder.glob("*.json"))), key=lambda run: run.date)
    if not runs:
        raise MoEEpConfigError(f"{folder} has no .json file. Write one with moe-ep bench --json.")
    cards = tables.distinct(run.card for run in runs)
    return [[_with_current_floor(run) for run in runs if run.card == card] for card in cards]


def _merged_rows(timed: list[Row]) -> list[Row]:
    """A cell that was timed beside peers outlasts a later one of the same commit that was not."""
    rows: dict[tuple[str, str, str, int], Row] = {}
    for row in timed:
        key = (row.layer, row.format, row.routing, row.tokens)
        earlier = rows.get(key, row)
        if row.peers or not earlier.peers or row.commit != earlier.commit:
            rows[key] = row
    return list(rows.values())


def _merged(runs: list[Results]) -> Results:
    """One card's runs, oldest first. A later run's cell replaces an earlier one's."""
    layers = {(m.shape, m.format): m for run in runs for m in run.layers}
    overheads = {(o.shape, o.format, o.ranks, o.tokens): o for run in runs for o in run.overheads}
    splits = {(c.shape, c.format, c.layout, c.tokens): c for run in runs for c in run.splits}
    transfers = {(t.layout, t.hidden, t.tokens): t for run in runs for t in run.transfers}
    return replace(
        runs[-1],
        rows=_merged_rows([row for run in runs for row in run.rows]),
        layers=list(layers.values()),
        overheads=list(overheads.values()),
        splits=list(splits.values()),
        transfers=list(transfers.values()),
        eager_forward=next((run.eager_forward for run in runs[::-1] if run.eager_forward), None),
        notes=tables.distinct(note for run in runs for note in run.notes),
    )


def _shapes_table(rows: list[Row]) -> Table:
    shapes = dict.fromkeys((r.shape, r.hidden, r.intermediate, r.experts, r.top_k) for r in rows)
    header = ["Shape", "Hidden", "Intermediate", "Experts", "Top-k"]
    return Table("Shapes", header, [list(map(str, shape)) for shape in shapes], labels=1)


def _runs_table(runs: list[Results]) -> Table:
    header = ["Date", "Commit", "PyTorch", "Peers", "Ceilings", "Command"]
    lines = [
        [
            run.date[:10] + ("" if run.complete else " (cut off)"),
            *(run.commit, run.torch, tables.versions_text(run), tables.ceilings_text(run)),
            run.command,
        ]
        for run in runs
    ]
    return Table("Runs", header, lines, labels=len(header))


def _sources(runs: list[Results]) -> str:
    """The commits and packages of some runs, and the range of each ceiling."""

    def span(values: list[float], unit: float) -> str:
        return " to ".join(tables.distinct(f"{end(values) / unit:,.0f}" for end in (min, max)))

    limits = []
    if reads := [max(run.read_bytes_per_s.values()) for run in runs if run.read_bytes_per_s]:
        limits.append(f"{span(reads, 1e9)} GB/s")
    rates = [pair for run in runs for pair in run.matrix_flop_per_s.items()]
    for kind in tables.distinct(name for name, _ in rates):
        found = [rate for name, rate in rates if name == kind]
        limits.append(f"{span(found, 1e12)} TFLOP/s in {kind}")
    packages = [f"torch {run.torch}" for run in runs] + [
        " ".join(pair) for run in runs for pair in run.peer_versions.items() if pair[0] != "torch"
    ]
    commits = " and ".join(tables.distinct(run.commit for run in runs))
    text = (
        f"Measured at {commits}, with {', '.join(tables.distinct(packages))}. "
        f"Ceilings: {', '.join(limits) or 'none measured'}."
    )
    return f"{markdown_text(text)}\n"


def _efficiency_table(results: Results, title: str) -> str:
    lines = [
        [name, one_token.replace("floor ", "").replace(" ", "", 1), *figures]
        for name, _, who, one_token, *figures in tables.summary_table(results, "grid", "").rows
        if who == tables.OURS
    ]
    order = {name: index for index, name in enumerate(FORMATS)}
    lines.sort(key=lambda line: order.get(line[0], len(order)))
    return markdown(Table(title, ["Format", *tables.GROUPS], lines, labels=1))


def _other_cards_section(files: list[Path]) -> list[str]:
    """Runs that lie apart, since a calibration takes a folder of one card's."""
    parts = []
    for run in map(Results.load, files):
        parts += [_efficiency_table(run, run.card), _sources([run])]
    return ["## Other cards\n", *parts] if parts else []


def _card_section(runs: list[Results], plot: Path) -> list[str]:
    results = _merged(runs)
    rows = [row for row in results.rows if row.study == "grid"]
    if not rows:
        return []
    parts = [
        f"## {markdown_text(results.card)}\n",
        f"![Efficiency against tokens](<{plot.name}>)\n",
        _efficiency_table(results, "Efficiency"),
    ]
    parts += _over_the_floor(runs, [row for row in rows if row.format != "bf16_12bit"])
    # A cell keeps its speed-up until it is next timed beside a peer.
    compared = [row for run in runs for row in run.rows if row.peers and row.study == "grid"]
    beside = replace(results, rows=_merged_rows(rows + compared))
    save_plot(beside.rows, results.card, plot)
    if (speed_ups := tables.speed_up_table(beside, "grid", "Speed-up over the fastest peer")).rows:
        parts += [
            markdown(speed_ups),
            "A figure is that peer's time over ours in the same run.\n",
        ]
    used = [run for run in runs if any(row in rows + beside.rows for row in run.rows)]
    parts.append(_sources(used))
    if not all(run.matrix_flop_per_s for run in used):
        parts.append("One run beside peers lacks valid matrix rates; the plot takes another's.\n")
    return parts


def _in_place_section(files: list[Path]) -> list[str]:
    parts = []
    for record, cells in map(in_place.load, files):
        card, commit, command = (
            markdown_text(record[key]) for key in ("card", "commit", "command")
        )
        parts += [f"{in_place.table(cells)}\n", f"Measured on {card} at {commit}, by {command}\n"]
    introduction = (
        "## Weights in place\n\n"
        "With `weights_in_place`, the kernel reads a framework's own tensors. The table shows\n"
        "the extra time by tokens: the mean over the shapes, and in brackets the worst.\n"
    )
    return [introduction, *parts] if parts else []


def write_page(folder: Path, page: Path) -> None:
    """Writes a section for each card in the folder's JSON files, and its plot beside the page."""
    cards, in_place_files, link_files = (
        sorted(folder.glob(f"{name}/*.json")) for name in ("cards", "in_place", "link")
    )
    files = *folder.glob("*.json"), *cards, *in_place_files, *link_files
    check_outputs({"the page": page}, {f"the result {file}": file for file in files})
    parts = [_INTRODUCTION]
    last = [*_other_cards_section(cards), *link_section(link_files)]
    last += [*_in_place_section(in_place_files), _METHOD]
    for index, runs in enumerate(_runs_by_card(folder)):
        plot = page.with_name(f"{page.stem}{f'-{index + 1}' if index else ''}.png")
        parts += _card_section(runs, plot)
    write_text(page, "\n".join([*parts, *last]))


def all_tables(folder: Path) -> str:
    """Markdown: every table, note and failure of each card in the folder's JSON files."""
    parts = []
    for runs in _runs_by_card(folder):
        results = _merged(runs)
        every = *tables.tables(results), _shapes_table(results.rows), _runs_table(runs)
        notes = [*results.notes, *(f"Failed: {failure}" for failure in tables.failures(results))]
        parts.append(f"## {markdown_text(results.card)}\n")
        parts += [markdown(table) for table in every if table.rows]
        parts.append("".join(f"- {markdown_text(note)}\n" for note in notes))
    return "\n".join(parts)


def main(argv: list[str] | None = None) -> None:
    """The module's command line."""
    parser = Program("page", __doc__)
    parser.add_argument("results", type=Path, help="a folder of files from moe-ep bench --json")
    output = parser.add_mutually_exclusive_group(required=True)
    output.add_argument("page", type=Path, nargs="?", help="the Markdown file to write")
    output.add_argument("--tables", action="store_true", help="print every table instead")
    with parser.running(argv) as args:
        if args.tables:
            print(all_tables(args.results))
        else:
            write_page(args.results, args.page)


if __name__ == "__main__":
    main()
