"""`moe-ep bench`: lists the cells, runs them in turn and reports."""

from __future__ import annotations

import argparse
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import torch

from moe_ep import MoEEpConfigError
from moe_ep.bench import ceilings, tables
from moe_ep.bench.checked import CHECKED_TOKENS, one_line
from moe_ep.bench.eager import measure_eager_forward
from moe_ep.bench.grid import MeasuredLayer, Sweep, run_layer
from moe_ep.bench.overhead import OverheadSweep, run_overhead
from moe_ep.bench.peers import PEERS, choose_peers, load_peers
from moe_ep.bench.peers.run import list_turns, run_peers
from moe_ep.bench.processes import run_processes
from moe_ep.bench.results import UNIFORM, Measurement, Results, SplitCell
from moe_ep.bench.timeline import TraceFile
from moe_ep.bench.timing import Timer
from moe_ep.bench.transfers import CASES, run_transfer
from moe_ep.console.outputs import Draft, check_outputs
from moe_ep.console.ranks import Processes, find_processes
from moe_ep.console.terminal import (
    choose_device,
    device_name,
    make_console,
    make_progress,
    print_table,
)
from moe_ep.planning.models import Model, open_model
from moe_ep.workload.formats import FORMATS, Format
from moe_ep.workload.shapes import (
    GRID,
    MAX_EXPERTS,
    MODELS,
    SHAPES,
    SMALL,
    TOKENS,
    Routing,
    Shape,
    local_experts,
    parse_shape,
    uniform_routing,
)
from moe_ep.workload.traces import read_traces, shape_for_trace

_OUTPUTS = ("json", "plot", "trace")
_SAVE_EVERY_S = 1.0  # A save takes longer than a small cell.


def bench(args: argparse.Namespace) -> int:
    """Runs the command. A cell that fails is reported, and the others still run.

    Under a launcher every process is a rank, and rank 0 reports for all.
    """
    processes = find_processes()
    quiet = processes is not None and processes.rank != 0
    if quiet:
        args.json = args.plot = None
    _check_arguments(args, processes)
    chosen = choose_peers([] if args.no_peers or processes else args.peers or list(PEERS))
    device = choose_device(args.device)
    results = Results(
        card=device_name(device),
        commit=args.commit or _git_commit(),
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        torch=str(torch.__version__),
        command=shlex.join(["moe-ep", *args.argv]),
    )
    model = None if args.model is None else open_model(args.model, args.formats and args.formats[0])
    formats = [FORMATS[name] for name in dict.fromkeys(args.formats or FORMATS)]
    if model and not args.formats:
        formats = [model.format]
    layers, overheads = _sweeps(args, model, formats, device.type == "cuda", results.notes)
    transfers = CASES[device.type] if args.split else []
    if processes:
        layers = [_over_processes(sweep, processes.size, model) for sweep in layers]
        _note_shared_gpus(processes, device, results)
    measured: list[MeasuredLayer] = []
    timer = Timer(device, args.seconds)
    files = {name: Draft(path) for name in _OUTPUTS if (path := getattr(args, name))}
    trace = TraceFile(files["trace"].path, results) if args.trace else None
    saver = _saving(results, files["json"].path if args.json else None)
    with make_progress(quiet=quiet) as progress, saver as save:
        total = sum(len(sweep.cells) * (1 + len(sweep.layouts)) for sweep in layers)
        total += sum(len(sweep.tokens) for sweep in overheads) + len(transfers)
        task = progress.add_task("ceilings", total=total)

        def finished(line: str) -> None:
            progress.update(task, advance=1, description=line)
            if progress.disable:
                progress.console.print(line)
            save()

        results.eager_forward = measure_eager_forward(device)
        for transfer in transfers:
            results.transfers.append(moved := run_transfer(transfer, timer))
            times = f"dispatch {_outcome(moved.dispatch)}, combine {_outcome(moved.combine)}"
            finished(f"{moved.layout} {moved.tokens}: {times}, copy {_outcome(moved.copy)}")
        if layers:
            _measure_ceilings(timer, formats, results)
            progress.console.print(f"{results.card}: {tables.ceilings_text(results)}")
        for sweep in layers:
            with _noting(f"{sweep} did not end cleanly", results):
                for row in (
                    run_processes(sweep, processes, timer, results)
                    if processes
                    else run_layer(sweep, timer, results, trace, measured if chosen else None)
                ):
                    if isinstance(row, SplitCell):
                        results.splits.append(row)
                        label = f"{row.shape} {row.format} {row.layout} {row.tokens}"
                        finished(f"{label}: {_outcome(row.split)}")
                    else:
                        results.rows.append(row)
                        label = f"{row.shape} {row.format} {row.routing} {row.tokens}"
                        finished(f"{label}: {_outcome(row)}")
        for each in overheads:
            with _noting(f"{each.shape.name} in {each.format.name} did not end cleanly", results):
                for cell in run_overhead(each, timer):
                    results.overheads.append(cell)
                    label = f"{cell.shape} {cell.format} {cell.tokens}: {_outcome(cell.one)}"
                    finished(f"{label}; on {cell.ranks} ranks: {_outcome(cell.many)}")
        save(now=True)
        labels = tables.distinct(sweep.format.label(sweep.shape) for sweep in layers)
        turns = list_turns(load_peers(chosen, labels, device, results), measured)
        progress.update(task, total=total + sum(len(layer.rows) for _, layer in turns))
        for name, row in run_peers(turns, timer, results.notes):
            label = f"{name}, {row.shape} {row.format} {row.routing} {row.tokens}"
            finished(f"{label}: {_outcome(row.peers[name])}")
    results.complete = results.cells == total
    if processes:
        processes.gather(None, last=True)  # Rank 0 stays until the others have read its store.
    if quiet:
        return 0  # A launcher would end rank 0, and its report, on seeing a failure.
    passed = results.complete and results.passed
    _report(results, files, passed)
    return 0 if passed else 1


def _over_processes(sweep: Sweep, ranks: int, model: Model | None) -> Sweep:
    """A shape is one rank's share, whereas a model's experts are divided among the ranks."""
    shape = sweep.shape
    if model and shape.name == model.shape.name:
        shape = replace(shape, experts=len(local_experts(shape, 0, ranks)))
    if shape.experts * ranks > MAX_EXPERTS:
        raise MoEEpConfigError(
            f"{shape.name} has {shape.experts} experts for each of {ranks} ranks, but a layer has "
            f"at most {MAX_EXPERTS}. Choose a shape with fewer, or start fewer processes."
        )
    return replace(sweep, shape=shape, study="processes")


def _note_shared_gpus(processes: Processes, device: torch.device, results: Results) -> None:
    if device.type == "cuda":
        gpus = set(processes.gather(str(torch.cuda.get_device_properties(device).uuid)))
        if len(gpus) < processes.size:
            results.notes.append(
                f"{processes.size} processes took turns on {len(gpus)} GPUs, so their times say "
                "nothing about a GPU for each."
            )


def _check_arguments(args: argparse.Namespace, processes: Processes | None) -> None:
    """Refuses before the run what would otherwise fail after it."""
    for name in ("ranks", "routing", "split", "trace", "peers"):
        if processes and getattr(args, name):
            raise MoEEpConfigError(
                f"--{name} is for one process, but {processes.name} started {processes.size}. "
                "Drop it, or start the command alone."
            )
    outputs = {"--json": args.json, "--plot": args.plot, "--trace": args.trace}
    model = Path(args.model).expanduser() if args.model else None
    if model and model.name == "config.json":
        model = model.parent
    check_outputs(outputs, {"--routing": args.routing, "a file of --model": model})
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MoEEpConfigError(f"--plot is {args.plot}. End its name in .png, .svg or .pdf.")
    if args.plot and args.ranks and not args.routing:
        raise MoEEpConfigError("--plot draws efficiency, which --ranks does not measure. Drop one.")
    if args.layouts and not args.split:
        raise MoEEpConfigError("--layouts is for the split layer. Add --split, or drop it.")
    if args.plot and args.shapes == [] and not (args.routing or args.model):
        raise MoEEpConfigError("--plot draws efficiency, but --shapes is empty. Name a shape.")
    if args.trace and args.ranks and not args.routing:
        raise MoEEpConfigError("--trace records the grid, which --ranks replaces. Drop one.")


def _git_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _sweeps(
    args: argparse.Namespace,
    model: Model | None,
    formats: list[Format],
    on_gpu: bool,
    notes: list[str],
) -> tuple[list[Sweep], list[OverheadSweep]]:
    shapes = list(GRID) if on_gpu else [SMALL]
    if model or args.shapes is not None:
        shapes = [parse_shape(name) for name in dict.fromkeys(args.shapes or ())]
    activation = args.activation or "swiglu"
    shapes = [replace(shape, activation=activation) for shape in shapes]
    if model:  # A row names only the activation, and the peers have no clamp.
        plain = replace(model.shape, clamp=None, apply_weight_on_input=False)
        shapes.append(replace(plain, activation=args.activation or plain.activation))
    other_models = [shape.name for shape in (*MODELS, *([model.shape] if model else []))]
    tokens = sorted(set(args.tokens or (TOKENS if on_gpu else TOKENS[:3])))
    layers, overheads = [], []
    for ranks in dict.fromkeys(args.ranks or ()):
        even = [count for count in tokens if count % ranks == 0]
        notes += [
            f"{count} tokens were not run on {ranks} ranks: they do not divide."
            for count in tokens
            if count not in even
        ]
        for shape in shapes if even else ():
            local_experts(shape, 0, ranks)
            overheads += [OverheadSweep(shape, each, ranks, even) for each in formats]
    layouts = tables.distinct(args.layouts or ["expert_major"]) if args.split else []
    for shape in () if args.ranks else shapes:
        cells = [(UNIFORM, uniform_routing(shape, count)) for count in tokens]
        study = "models" if shape.name in other_models else "grid"
        layers += [Sweep(study, shape, each, cells, layouts) for each in formats]
    if args.routing:
        sizes = replace(SHAPES["dsv3"] if on_gpu else SMALL, activation=activation)
        for shape, cells in _trace_cells(args.routing, sizes, tokens, notes).items():
            layers += [Sweep("routing", shape, each, cells) for each in formats]
    if not (layers or overheads or args.split):
        causes = " ".join(notes) or "give --model, --shapes or --routing."
        raise MoEEpConfigError(f"no cell to run: {causes}")
    return layers, overheads


def _trace_cells(
    path: Path, sizes: Shape, tokens: list[int], notes: list[str]
) -> dict[Shape, list[tuple[str, Routing]]]:
    """Each trace at `sizes` with its own experts and top-k, beside uniform routing."""
    cells: dict[Shape, list[tuple[str, Routing]]] = {}
    for name, trace in read_traces(path).items():
        shape, length = shape_for_trace(sizes, trace), len(trace.ids)
        if shape not in cells:
            cells[shape] = [(UNIFORM, uniform_routing(shape, count)) for count in tokens]
        shuffled = torch.randperm(length, generator=torch.Generator().manual_seed(0))
        for count in tokens:
            if count > length:
                notes.append(f"{name} was not run at {count} tokens: it holds {length}.")
                continue
            # A decode batch mixes sequences, whereas a prefill batch is a run of one.
            rows = shuffled[:count] if count <= tables.MAX_DECODE_TOKENS else slice(count)
            label = f"{name} (trace)" if name == UNIFORM else name
            cells[shape].append((label, Routing(trace.ids[rows], trace.weights[rows])))
    return cells


@contextmanager
def _saving(results: Results, path: Path | None) -> Iterator[Callable[..., None]]:
    """Gives a function that saves the results unless it just has. A run that is cut off saves."""
    due = 0.0

    def save(*, now: bool = False) -> None:
        nonlocal due
        if path and results.cells and (now or time.monotonic() >= due):
            results.save(path)
            due = time.monotonic() + _SAVE_EVERY_S

    try:
        yield save
    finally:
        save(now=True)


@contextmanager
def _noting(what: str, results: Results) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        results.notes.append(f"{what}: {one_line(error)}")


def _measure_ceilings(timer: Timer, formats: list[Format], results: Results) -> None:
    for name, reader in ceilings.readers(timer.device).items():
        with _noting(f"Read bandwidth by {name} was not measured", results):
            results.read_bytes_per_s[name] = ceilings.read_bandwidth(timer, reader)
    for name in tables.distinct(each.activations for each in formats):
        with _noting(f"The {name} matrix rate was not measured", results):
            results.matrix_flop_per_s[name] = ceilings.matrix_rate(timer, name)


def _outcome(measurement: Measurement) -> str:
    time = "" if measurement.us is None else f"{measurement.us:,.1f} µs"
    return f"{time} FAILED, {measurement.failure}".strip() if measurement.failure else time


def _report(results: Results, files: dict[str, Draft], passed: bool) -> None:
    if "json" in files:
        results.save(files["json"].path)
    console = make_console()
    for table in reversed(tables.tables(results)):  # The headline last, where it stays in view.
        print_table(console, table)
    console.print(f"\n{results.card}, commit {results.commit}.")
    if results.rows:
        console.print(f"Ceilings: {tables.ceilings_text(results)}.")
    console.print(f"Each cell is checked against float64, on up to {CHECKED_TOKENS} of its tokens.")
    if results.peer_versions:
        console.print(f"Peers: {tables.versions_text(results)}.")
    for note in results.notes:
        console.print(note)
    for failure in tables.failures(results):
        console.print(f"FAILED {failure}", style="red")
    if "plot" in files:
        from moe_ep.bench.plot import save_plot

        save_plot(results, files["plot"].path, files["plot"].target.suffix)
    for file in files.values():
        if passed:
            file.accept()
        elif file.path != file.target:
            console.print(f"The run failed, so {file.target} is as it was. See {file.path}.")
