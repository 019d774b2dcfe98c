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

This page compares one layer on one GPU with the hardware's limit and other libraries.
The **floor** is the time that the GPU needs to read the weights or to multiply them, whichever is
longer. **Efficiency** is the floor divided by the measured time. Decode is 2 to 128 tokens, middle
is 129 to 2,047, and prefill is 2,048 or more. Each figure is a mean over the [shapes](#shapes).

`bench/page.py` generates this page, and [`moe-ep bench`](cli.md#moe-ep-bench) measures your GPU.
"""

_METHOD = f"""\
## Method

**Time** is that of the whole `forward`, from bf16 tokens and routing to the bf16 output. Weights
and tokens are random, and routing is uniform. One layer, built for {MAX_TOKENS:,} tokens, serves
every token count. The figure is the median of {timing.MIN_REPLAYS} to {timing.MAX_REPLAYS} replays
of a CUDA graph. Before each replay, the L2 cache is flushed by reading a buffer
{timing.FLUSH_L2_SIZES} times its size.

At prefill a GPU runs at its power limit, so its clock depends on what ran just before. A call of
over {timing.MOST_UNSETTLED_TOKENS} tokens is therefore timed after a pause of {timing.PAUSE_S} s
and about {timing.SETTLING_S} s of untimed replays.

**The floor** is the larger of two times:

- Bytes divided by read bandwidth. The bytes are the tokens in and out, and the codes and scales of
  the experts that got a token. MXFP8 counts as block FP8, because packing folds its scales into the
  codes. The bandwidth is that of the faster of two streaming reads of 4 GiB.
- `6 * tokens * top_k * hidden * intermediate` operations divided by the matrix rate. That rate is
  what cuBLAS sustains on random square matrices of size {ceilings.MATRIX_SIZE:,}, in the
  activations' type. It is not a bound.

Each run measures both. Means of efficiency and speed-up are geometric. For one token,
the table shows the mean time above the floor.

**Every timed output is checked** against float64 on the dequantised weights. Above {CHECKED_TOKENS}
tokens, a sample of {CHECKED_TOKENS} is compared, and the rest must be finite. A time that fails
is left out, and its table says so.

**A peer** is another library, run as a whole layer in one graph with the same weights, tokens,
check and timing. Its time is that of its fastest [setting](cli.md#peers). For `deepgemm`, `humming`
and `vllm`, the two GEMMs are the library's, and our Triton kernels sort, quantise, activate and
combine. So `vllm` means only vLLM's Triton MoE kernel.
`flashinfer_12bit` does not count as a fastest peer, because it reads another format: a second,
lossless copy in 12 bits.

## Other measurements

`bench/results/` holds every cell. `python -m bench.page bench/results --tables` prints them, with
each run's command, other models, recorded routing, ranks that share a GPU, the split path, the
host's time and memory. [What has run](architecture.md#what-has-run) compares today's kernels.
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


def _runs_table(runs: list[Results], *, with_commands: bool) -> Table:
    header = ["Date", "Commit", "PyTorch", "Peers", "Ceilings", *["Command"] * with_commands]
    lines = [
        [
            run.date[:10] + ("" if run.complete else " (cut off)"),
            *(run.commit, run.torch, tables.versions_text(run), tables.ceilings_text(run)),
            *[run.command] * with_commands,
        ]
        for run in runs
    ]
    return Table("Runs", header, lines, labels=len(header))


def _card_section(runs: list[Results], plot: Path) -> list[str]:
    results = _merged(runs)
    rows = [row for row in results.rows if row.study == "grid"]
    if not rows:
        return []
    save_plot(rows, results.card, plot)
    summary = tables.summary_table(results, "grid", "").rows
    ours = [[name, *figures] for name, _, who, *figures in summary if who == tables.OURS]
    parts = [
        f"## {markdown_text(results.card)}\n",
        f"![Efficiency against tokens](<{plot.name}>)\n",
        markdown(Table("Efficiency", ["Format", *tables.GROUPS], ours, labels=1)),
    ]
    plain = [row for row in rows if row.format != "bf16_12bit"]
    if len(plain) < len(rows):
        parts.append("`bf16_12bit` is set against bf16's floor, and reads fewer bytes.\n")
    parts += _over_the_floor(runs, plain)
    # A cell keeps its speed-up until it is next timed beside a peer.
    compared = [row for run in runs for row in run.rows if row.peers and row.study == "grid"]
    beside = replace(results, rows=_merged_rows(compared))
    if (speed_ups := tables.speed_up_table(beside, "grid", "Speed-up over the fastest peer")).rows:
        parts += [
            markdown(speed_ups),
            "A figure is that peer's time over ours in the same run.\n",
        ]
    parts += [markdown(_shapes_table(rows)), "Each is one rank's share of a model.\n"]
    used = [run for run in runs if any(row in rows + beside.rows for row in run.rows)]
    return [*parts, markdown(_runs_table(used, with_commands=False))]


def _in_place_section(files: list[Path]) -> list[str]:
    parts = []
    for record, cells in map(in_place.load, files):
        card, commit, command = (
            markdown_text(record[key]) for key in ("card", "commit", "command")
        )
        parts += [f"{in_place.table(cells)}\n", f"Measured on {card} at {commit}, by {command}\n"]
    introduction = (
        "## Weights in place\n\n"
        "With `weights_in_place`, the kernel reads a framework's own tensors, and the layer keeps "
        "no packed copy.\nThe table shows the extra time for each number of tokens: "
        "the mean over the shapes,\nand in brackets the worst shape.\n"
    )
    return [introduction, *parts] if parts else []


def write_page(folder: Path, page: Path) -> None:
    """Writes a section for each card in the folder's JSON files, and its plot beside the page."""
    files, in_place_files, link_files = (
        sorted(folder.glob(f"{name}*.json")) for name in ("", "in_place/", "link/")
    )
    inputs = {f"the result {file}": file for file in (*files, *in_place_files, *link_files)}
    check_outputs({"the page": page}, inputs)
    parts = [_INTRODUCTION]
    last = [*link_section(link_files), *_in_place_section(in_place_files), _METHOD]
    for index, runs in enumerate(_runs_by_card(folder)):
        plot = page.with_name(f"{page.stem}{f'-{index + 1}' if index else ''}.png")
        parts += _card_section(runs, plot)
    write_text(page, "\n".join([*parts, *last]))


def all_tables(folder: Path) -> str:
    """Markdown: every table, note and failure of each card in the folder's JSON files."""
    parts = []
    for runs in _runs_by_card(folder):
        results = _merged(runs)
        commands = _runs_table(runs, with_commands=True)
        every = *tables.tables(results), _shapes_table(results.rows), commands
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
