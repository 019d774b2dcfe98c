"""`moe-ep doctor`: what works on this machine and, for what does not, why and the remedy."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import combinations
from typing import Any

import rich.table
import torch

from moe_ep import BootstrapConfig, MoEEpConfigError, MoEEpTensors, MoEWeightPack, _core
from moe_ep.console.ranks import Processes, find_processes
from moe_ep.console.terminal import Table, make_console, print_table
from moe_ep.core.bootstrap_utils import find_rendezvous, no_rendezvous
from moe_ep.core.launcher import detect_launcher, spans_hosts
from moe_ep.core.stores import has_master_address
from moe_ep.reference import ERROR_BOUNDS
from moe_ep.workload.shapes import Shape, build_layer


@dataclass(frozen=True)
class _Finding:
    name: str
    available: bool
    detail: str


@dataclass(frozen=True)
class _Pair:
    rank: int
    peer: int
    path: str
    latency_us: float
    gb_per_s: float


@dataclass
class _Job:
    """What rank 0 has heard from all ranks."""

    ranks: list[dict[str, Any]] = field(default_factory=list)
    pairs: list[_Pair] = field(default_factory=list)


def doctor(args: argparse.Namespace) -> int:
    """Prints the findings. Returns 1 if a part that `--require` names is not available."""
    os.environ.setdefault("UCX_LOG_FILE", "stderr")  # Its default would spoil the JSON.
    gpus = _check_gpus()
    findings = [
        _check("cpu", partial(_run_layer, None)),
        *gpus,
        _check_peer(),
        _check_library("nccl_ep", _core.Library.NCCL, can_run=gpus[0].available),
        _check_library("nixl_ep", _core.Library.NIXL, can_run=True),
        _check_library("nvshmem", _core.Library.NVSHMEM, can_run=gpus[0].available),
        _check("launcher", _describe_launcher),
    ]
    job = _Job()
    if findings[-1].available and (processes := find_processes(args.timeout)):
        gpu = int(gpus[0].name.partition(":")[2]) if gpus[0].available else None
        meet = partial(_meet, processes, gpu, args.timeout, findings, job)
        findings.append(_check("pairs", meet))
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "built_with_cuda": _core.WITH_CUDA,
    }
    if not args.json:
        _print_findings(findings)
        if job.pairs:
            _print_pairs(job.pairs)
    elif (rank := _own_rank()) == 0:
        records = {"parts": list(map(asdict, findings)), **asdict(job)}
        print(json.dumps({"version": 1, **versions, **records}), flush=True)
    elif not findings[-1].available:  # The launcher or the pairs, so rank 0 may not have heard.
        sys.stderr.write(f"moe-ep doctor: rank {rank}: {findings[-1].detail}\n")
    lacking = {finding.name.partition(":")[0] for finding in findings if not finding.available}
    if not any(finding.name == "pairs" for finding in findings):
        lacking.add("pairs")
    return 1 if lacking.intersection(args.require) else 0


def _own_rank() -> int:
    with suppress(MoEEpConfigError):  # Bad variables are the launcher's own finding.
        if launcher := detect_launcher():
            return launcher.rank
    return 0


def _print_findings(findings: list[_Finding]) -> None:
    console = make_console()
    build = "with" if _core.WITH_CUDA else "without"
    table = rich.table.Table(box=None, pad_edge=False)
    for title in ("Part", "Available", "Detail"):
        table.add_column(title, overflow="fold")
    for finding in findings:
        table.add_row(finding.name, "yes" if finding.available else "no", finding.detail)
    with console.capture() as capture:
        console.print(
            f"moe_ep, built {build} CUDA, on Python {platform.python_version()} "
            f"and torch {torch.__version__}\n"
        )
        console.print(table)
    # In one write, since a launcher's ranks share their output.
    print("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()), end="", flush=True)


def _print_pairs(pairs: list[_Pair]) -> None:
    rows = [
        [str(p.rank), str(p.peer), p.path, f"{p.latency_us:,.1f}", f"{p.gb_per_s:,.2f}"]
        for p in pairs
    ]
    header = ["From", "To", "Path", "Latency µs", "GB/s"]
    print_table(make_console(), Table("Pairs of ranks", header, rows, labels=3))


def _meet(
    processes: Processes, gpu: int | None, timeout_s: float, findings: list[_Finding], job: _Job
) -> str:
    """Collective. Sends `findings` to rank 0, tests every pair, and fills rank 0's `job`."""
    config = BootstrapConfig(processes.size, processes.rank, device=gpu)
    rendezvous = find_rendezvous(config, timeout_s, last_chance=True)
    if rendezvous is None:
        raise no_rendezvous(config)
    report = {"rank": processes.rank, "parts": list(map(asdict, findings))}
    job.ranks = processes.gather(report, last=True)
    own = rendezvous.for_rank(config, 0, timeout_s).survey(gpu)
    for rank, rows in enumerate(processes.gather(own, last=True)):
        job.pairs.extend(_Pair(rank, *row) for row in rows)
    return f"Bytes went to each of the {len(own)} other rank(s) and arrived intact"


def _check(name: str, describe: Callable[[], str]) -> _Finding:
    try:
        return _Finding(name, True, describe())
    except (ValueError, RuntimeError) as error:
        return _Finding(name, False, " ".join(str(error).split()))


def _check_gpus() -> list[_Finding]:
    # Where torch finds no GPU, the library's own refusal of the first one says why.
    gpus = list(range(max(torch.cuda.device_count(), 1)))
    with suppress(MoEEpConfigError):  # Bad variables are the launcher's own finding.
        if (launcher := detect_launcher()) and launcher.world_size > 1:
            gpus = [launcher.local_rank % len(gpus)]  # The others are its peers'.
    return [_check(f"cuda:{index}", partial(_run_layer, index)) for index in gpus]


def _run_layer(gpu: int | None) -> str:
    """Runs one token through one expert whose matrices average their input."""
    if gpu is not None:
        _core.require_gpu(gpu)
        if not torch.cuda.is_available():
            raise RuntimeError("This torch cannot use the GPU. Install a build of torch for CUDA.")
    size, device = 128, "cpu" if gpu is None else f"cuda:{gpu}"
    weights = MoEWeightPack(  # Their device is the layer's.
        torch.full((1, 2 * size, size), 1 / size, device=device),
        torch.full((1, size, size), 1 / size, device=device),
    )
    layer = build_layer(BootstrapConfig(1, 0, device=gpu), Shape("", size, size, 1, 1), weights, 1)
    x = torch.ones(1, size, dtype=torch.bfloat16, device=device)
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    y = layer(MoEEpTensors(x, ids, torch.ones(1, 1, device=device)))
    layer.check()
    kernel = layer.describe()["kernel"]
    layer.destroy()
    error = float((y.float() / torch.sigmoid(torch.tensor(1.0)).item() - 1).abs().max())
    if not error <= ERROR_BOUNDS["bf16"]:
        raise RuntimeError(f"The kernel {kernel} is off by {error:.2g}. Please report this.")
    name = platform.machine() if gpu is None else torch.cuda.get_device_name(gpu)
    return f"{name}: a layer ran correctly on the kernel {kernel}"


def _check_peer() -> _Finding:
    pairs = combinations(range(torch.cuda.device_count() if _core.WITH_CUDA else 0), 2)
    apart = [f"{a} and {b}" for a, b in pairs if not torch.cuda.can_device_access_peer(a, b)]
    detail = "Built in, for the ranks of one host"
    if apart:
        detail += f". GPUs {', '.join(apart)} have no peer access: give their ranks different hosts"
    return _Finding("peer", True, detail)


def _check_library(name: str, library: _core.Library, *, can_run: bool) -> _Finding:
    is_loaded, detail = _core.probe(library)
    if is_loaded and not can_run:
        return _Finding(name, False, f"{detail} loads, but needs a GPU: see cuda:0")
    return _Finding(name, is_loaded, detail)


def _describe_launcher() -> str:
    launcher = detect_launcher()
    if launcher is None:
        return "None: ranks are threads, or meet through a group or store that the program gives"
    place = f"Rank {launcher.rank} of {launcher.world_size} under {launcher.name}"
    if spans_hosts(launcher) and not has_master_address():
        raise RuntimeError(f"{place}, on several hosts. Set MASTER_ADDR and MASTER_PORT.")
    return place
