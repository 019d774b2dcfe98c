"""`moe-ep plan`: a layer's predicted time and a model's memory on each path."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, fields, replace
from typing import Any

from moe_ep import MoEEpConfigError
from moe_ep.console.terminal import Table, make_console, print_table
from moe_ep.planning.footprint import Footprint
from moe_ep.planning.forecast import SHIPPED, Calibration, Deployment, Scenario
from moe_ep.planning.models import MODELS, open_model
from moe_ep.workload.shapes import SHAPES, parse_shape


def plan(args: argparse.Namespace) -> int:
    """Prints a plan for each number of GPUs and of tokens. Returns 1 if no path fits in one."""
    if args.shape in SHAPES:
        raise MoEEpConfigError(
            f"--shape is {args.shape}, which holds one rank's experts only. Give the whole layer "
            f"as HIDDENxINTERMEDIATExEXPERTSxTOPK, or --model with one of {', '.join(MODELS)}."
        )
    footprint = Footprint(args.layers or 1)
    if args.model is None:
        shape, format_name = parse_shape(args.shape), args.format or "bf16"
    else:
        model = open_model(args.model, args.format)
        shape, format_name = model.shape, model.format.name
        if args.layers is None:
            footprint = model.footprint()
    if args.other_weights_gb is not None:
        footprint = replace(footprint, other_gb=args.other_weights_gb)
    shape = replace(shape, activation=args.activation or shape.activation)
    calibration = Calibration.load(args.calibration or SHIPPED)
    max_tokens = args.max_tokens or max(args.tokens)
    if max(args.tokens) > max_tokens:
        raise MoEEpConfigError(
            f"--tokens is {max(args.tokens)}, but --max-tokens is {max_tokens}. Raise the latter."
        )
    given = {field.name: getattr(args, field.name) for field in fields(Deployment)}
    given = {name: value for name, value in given.items() if value is not None}
    uneven_gb = 0.0 if args.format else footprint.uneven_gb

    plans = []
    for gpus in args.gpus:
        other_gb = max(0.0, (footprint.other_gb or 0.0) + uneven_gb / gpus)
        given |= {"layers": footprint.layers, "other_weights_gb": other_gb}
        for tokens in args.tokens:
            site = Deployment(**given | {"gpus": gpus, "tokens": tokens, "max_tokens": max_tokens})
            paths = Scenario(shape, format_name, site).rank_paths(calibration.constants)
            plans.append(
                asdict(site)
                | {
                    "recommended": _best(paths, "fits"),
                    "recommended_for_graphs": _best(paths, "fits", "graphs"),
                    "paths": paths,
                }
            )
    report = {
        "version": 1,
        "predicted": True,
        "note": f"Predicted, not measured: from a model fitted to one {calibration.card}.",
        "calibration": {"card": calibration.card, "commit": calibration.commit},
        "model": asdict(shape),
        "format": format_name,
        "other_weights_known": footprint.other_gb is not None,
        "plans": plans,
    }
    if args.json:
        print(json.dumps(report))
    else:
        _print_report(report)
    return int(any(each["recommended"] is None for each in plans))


def _best(paths: list[dict[str, Any]], *needs: str) -> dict[str, Any] | None:
    able = (path for path in paths if all(path.get(need) for need in needs))
    keys = ("backend", "layout", "us", "kv_cache_bytes")
    return next(({key: path[key] for key in keys} for path in able), None)


def _name(path: dict[str, Any]) -> str:
    return "mega" if path["layout"] is None else f"{path['backend']} {path['layout']}"


def _print_report(report: dict[str, Any]) -> None:
    console = make_console()
    console.print(report["note"], style="bold")
    console.print(
        "{name} in {format}: hidden {hidden}, intermediate {intermediate}, {experts} experts, "
        "top-{top_k}, {activation}".format(format=report["format"], **report["model"])
    )
    first = report["plans"][0]
    console.print(
        "{gpus_per_node} GPUs a node; {link_gb_per_s:g} GB/s within it and {network_gb_per_s:g} "
        "between nodes; imbalance {imbalance:g}\nBuilt for {max_tokens} tokens a GPU; "
        "{memory_gb:g} GB a GPU; {layers} MoE layer(s)".format(**first)
    )
    if not report["other_weights_known"]:
        console.print(
            "The other weights are NOT counted, and the layers may be off: transformers is "
            "missing or cannot build this config. Give the model's folder or hub id, or "
            "--layers and --other-weights.",
            style="bold",
        )
    for each in report["plans"]:
        able = [path for path in each["paths"] if "obstacle" not in path]
        title = f"Predicted for {each['gpus']} GPU(s) with {each['tokens']} tokens each"
        header = [
            "Path",
            "Layer µs",
            "Dispatch",
            "Experts",
            "Combine",
            "GB",
            "KV cache GB",
            "Graphs",
        ]
        rows = [_row(path, each["other_weights_gb"]) for path in able]
        print_table(console, Table(title, header, rows, labels=1))
        if able:
            experts = able[0]["packed_weight_bytes"] * each["layers"]
            console.print(
                f"Of each GPU's figure, routed experts are {experts / 1e9:,.2f} GB and other "
                f"weights {each['other_weights_gb']:,.2f} GB."
            )
        blocked = [path for path in each["paths"] if "obstacle" in path]
        for obstacle in dict.fromkeys(path["obstacle"] for path in blocked):
            names = ", ".join(_name(path) for path in blocked if path["obstacle"] == obstacle)
            console.print(f"Cannot run: {names}. Each {obstacle}.")
        if not able:
            console.print("No path can run. Change --gpus or --gpus-per-node.", style="bold")
            continue
        best, captured = each["recommended"], each["recommended_for_graphs"]
        if best is None:
            remedy = "Use more GPUs, fewer tokens or a narrower format."
            if each["other_weights_gb"] >= each["memory_gb"]:
                remedy = (
                    "The other weights alone fill every GPU. Split them by tensor parallelism, "
                    "and give one GPU's share as --other-weights."
                )
            console.print(f"No path fits in {each['memory_gb']:g} GB. {remedy}", style="bold")
            continue
        console.print(
            f"Recommended: {_name(best)}, predicted {best['us']:,.0f} µs a layer, with "
            f"{best['kv_cache_bytes'] / 1e9:,.1f} GB a GPU left for the KV cache",
            style="bold",
        )
        if captured is None:
            console.print("In a CUDA graph: no path fits")
        elif captured != best:
            console.print(f"In a CUDA graph: {_name(captured)}, predicted {captured['us']:,.0f} µs")


def _row(path: dict[str, Any], other_gb: float) -> list[str]:
    return [
        _name(path),
        *(f"{path[key]:,.0f}" for key in ("us", "dispatch_us", "experts_us", "combine_us")),
        f"{path['total_bytes'] / 1e9 + other_gb:,.2f}{'' if path['fits'] else ' (over)'}",
        f"{path['kv_cache_bytes'] / 1e9:,.2f}",
        "yes" if path["graphs"] else "no",
    ]
