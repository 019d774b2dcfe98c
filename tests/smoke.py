"""A round trip through each transport of the split path. It needs only moe_ep and PyTorch.

    torchrun --nproc-per-node 4 tests/smoke.py [--device cpu|cuda] [BACKEND...]

Rank 0 prints `SMOKE_RESULT: <backend> OK` once every rank has passed. Without names, a transport
that cannot run here is reported as skipped; one that is named must run.
"""

import argparse
import math
import os

import torch

import moe_ep

BACKENDS = ("peer", "nccl_ep", "nixl_ep")
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
SPANS_HOSTS = int(os.environ.get("LOCAL_WORLD_SIZE", RANKS)) < RANKS
TOKENS, HIDDEN, TOP_K = 64, 4096, 4
EXPERTS = math.ceil(8 / RANKS) * RANKS


def choose_gpu():
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if local_ranks > gpus:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{RANK}"
    if local_ranks == RANKS:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return torch.cuda.current_device()


def round_trip(backend, device, gpu):
    layer = moe_ep.MoEEpLayer(
        moe_ep.BootstrapConfig(RANKS, RANK, device=gpu),
        moe_ep.FleetParams(EXPERTS, TOKENS, HIDDEN),
        None,
        backend=backend,
    )
    torch.manual_seed(RANK)
    x = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
    weights, ids = torch.rand(TOKENS, EXPERTS, device=device).topk(TOP_K)
    batch = moe_ep.MoEEpTensors(x, ids, weights)
    y = layer(batch)
    layer.check()
    expected = x.float() * weights.sum(dim=1, keepdim=True)  # The experts return their input.
    torch.testing.assert_close(y.float(), expected, rtol=0.05, atol=0.05)
    layer(batch)  # Ends only if every rank got this far.
    layer.check()
    layer.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help=", ".join(BACKENDS))
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    args = parser.parse_args()
    gpu = choose_gpu() if args.device == "cuda" else None
    for backend in args.backends or BACKENDS:
        if not args.backends and backend == "nccl_ep" and gpu is None:
            result = "SKIPPED (it needs a GPU)"
        elif not args.backends and backend == "peer" and SPANS_HOSTS:
            result = "SKIPPED (it stays within a host)"
        elif not args.backends and backend not in moe_ep.available_backends():
            result = "SKIPPED (its library is missing; see `moe-ep doctor`)"
        else:
            round_trip(backend, args.device, gpu)
            result = "OK"
        if RANK == 0:
            print(f"SMOKE_RESULT: {backend} {result}", flush=True)


if __name__ == "__main__":
    main()
