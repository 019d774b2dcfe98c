"""Names, field order and defaults, and what the package needs at import."""

import copy
import dataclasses
import inspect
import os
import subprocess
import sys

import pytest
import torch

import moe_ep
from moe_ep import (
    BootstrapConfig,
    EpAlgorithm,
    EpLayout,
    FleetParams,
    MoEEpTensors,
    MoEEpTransportError,
    MoEWeightPack,
    PrequantizedMoEWeights,
    UnquantizedMoEWeights,
    dummy_moe_weights,
)
from moe_ep.core.launcher import Launcher, detect_launcher

SIGNATURES = {
    "BootstrapConfig": "world_size, rank, stream=0, auto_bootstrap=True, nccl_comm=None, "
    "process_group=None, tcp_store=None, *, device=None, host=None",
    "FleetParams": "num_experts, max_tokens_per_rank, token_hidden_size, dtype_bytes=2, "
    "algorithm=<EpAlgorithm.LOW_LATENCY: 0>, layout=<EpLayout.EXPERT_MAJOR: 1>",
    "MoEEpTensors": "hidden_states, topk_ids, topk_weights, scales=None, fc1_alpha=None, "
    "fc2_alpha=None, fc1_norm_const=None, recv_count=None, num_tokens_per_expert=None",
    "MoEWeightPack": "w13, w2, w13_scale=None, w2_scale=None, *, format=None, w13_bias=None, "
    "w2_bias=None, w13_global_scale=None, w2_global_scale=None, "
    "w13_zero_point=None, w2_zero_point=None, expert_ids=None, "
    "w13_order=None, formula=None",
    "MegaConfig": "megakernel, quantize_input=True, preprocess_weights=True, "
    "transformed_weights=None, *, weights_in_place=False, shared_expert=None",
    "AutoMegaMoeConfig": "intermediate_size, top_k, kernel_name='auto', weight_format=None, "
    "activation_format='auto', activation=None, clamp=None, apply_weight_on_input=None, "
    "batch_invariant=False, max_sms=None, timeout_s=60.0, spare_slots=0, *, w13_order=None, "
    "knobs=None, combine_dtype='bf16'",
    "MoEEpLayer": "bootstrap, fleet_params, weights, fleet_knobs=(), backend='nccl_ep'",
    "MoEEpMegaLayer": "bootstrap, fleet_params, weights, backend, *, fleet_knobs=()",
    "MoEEpTransportError": "fn, code, detail='', code_name=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(moe_ep, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BootstrapConfig(0, 0), "world_size is 0"),
        (lambda: BootstrapConfig(2, 2), "rank is 2"),
        (lambda: BootstrapConfig(2, -1), "rank is -1"),
        (lambda: BootstrapConfig(2.0, 0), "world_size is 2.0"),
        (lambda: BootstrapConfig(1, 0, device=-1), "device is -1"),
        (lambda: BootstrapConfig(1, 0, device="cuda:0"), "device is 'cuda:0'"),
        (lambda: BootstrapConfig(1, 0, stream=None), "stream is None"),
        (lambda: FleetParams(0, 1, 32), "num_experts is 0"),
        (lambda: FleetParams(8, -4, 32), "max_tokens_per_rank is -4"),
        (lambda: FleetParams(8, 2**70, 32), f"max_tokens_per_rank is {2**70}"),
        (lambda: FleetParams(8, 1, True), "token_hidden_size is True"),
        (lambda: FleetParams(8, 1, 32, algorithm="fast"), "algorithm is 'fast'"),
        (lambda: FleetParams(8, 1, 32, 2, EpAlgorithm(1), EpLayout(2)), "RANK_MAJOR"),
        (lambda: MoEWeightPack(1, 2, w13_scale=3), "w2_scale is None"),
        (lambda: MoEWeightPack(1, 2, w2_scale=3), "w13_scale is None"),
        (lambda: MoEWeightPack(1, 2, expert_ids=3), "expert_ids is 3"),
        (lambda: MoEWeightPack(1, 2, expert_ids=[0.0]), "expert_ids is"),
        (lambda: MoEWeightPack(1, 2, expert_ids=[-2]), "expert_ids is"),
        (lambda: MoEWeightPack(1, 2, expert_ids={0, 1}), "expert_ids is"),
        (lambda: MoEWeightPack(1, 2, w13_order="up"), "w13_order is 'up'.*interleaved"),
        (lambda: MoEWeightPack(1, 2, formula="swiglu"), "pass a Formula"),
    ],
)
def test_bad_values(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("error", [TypeError, moe_ep.MoEEpConfigError])
def test_a_class_with_the_wrong_scales(error):
    with pytest.raises(error, match="UnquantizedMoEWeights"):
        UnquantizedMoEWeights(1, 2, 3, 4)
    with pytest.raises(error, match="PrequantizedMoEWeights"):
        PrequantizedMoEWeights(1, 2)


def test_packs_pick_their_class_and_are_frozen():
    plain = dummy_moe_weights(num_local_experts=3, hidden=64, intermediate=32)
    assert type(plain) is UnquantizedMoEWeights
    assert torch.equal(plain.w13, torch.zeros(3, 64, 64))
    assert torch.equal(plain.w2, torch.zeros(3, 64, 32))
    scaled = MoEWeightPack(plain.w13, plain.w2, w13_scale=torch.ones(1), w2_scale=torch.ones(1))
    for pack in (scaled, copy.deepcopy(scaled), dataclasses.replace(scaled, format="fp8_block")):
        assert type(pack) is PrequantizedMoEWeights
    for record, name in [(plain, "w2"), (FleetParams(1, 1, 32), "layout")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(record, name, None)


def test_num_tokens():
    assert MoEEpTensors(torch.empty(5, 32), None, None).num_tokens == 5


def test_errors():
    assert issubclass(moe_ep.MoEEpArchError, moe_ep.MoEEpConfigError)
    assert issubclass(moe_ep.MoEEpConfigError, ValueError)
    for name in ("NotBuilt", "FaultToleranceUnsupported", "RankEvicted", "Transport"):
        assert issubclass(getattr(moe_ep, f"MoEEp{name}Error"), RuntimeError)
    error = copy.copy(MoEEpTransportError("check", 110, "rank 1 is silent", code_name="TIMEOUT"))
    assert (error.fn, error.code, error.code_name) == ("check", 110, "TIMEOUT")
    assert str(error) == "check failed with TIMEOUT: rank 1 is silent"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 SLURM_PROCID=0", Launcher("torchrun", 5, 8, 1)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", Launcher("mpirun", 1, 2, 1)),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", Launcher("mpirun", 3, 4, 1)),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0", Launcher("srun", 2, 4, 0)),
        (
            "PMI_RANK=2 PMI_SIZE=4 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0",
            Launcher("srun", 2, 4, 0),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),  # A batch script, not a step.
        ("RANK=1 WORLD_SIZE=2 MEGA_NO_DIST=1", None),
    ],
)
def test_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert detect_launcher() == expected


WITHOUT_TORCH = """
import os, sys
sys.modules["torch"] = None
import numpy
from moe_ep import *

weights = MoEWeightPack(numpy.ones((1, 64, 32), "float32"), numpy.ones((1, 32, 32), "float32"))
backend = MegaConfig(AutoMegaMoeConfig(32, 1))
build = lambda bootstrap: MoEEpMegaLayer(bootstrap, FleetParams(2, 1, 32), weights, backend)
print(run_ranks(build, 2, "cpu")[1].describe()["kernel"], os.environ["CUDA_DEVICE_MAX_CONNECTIONS"])
"""


@pytest.mark.parametrize(("given", "expected"), [(None, "32"), ("4", "4")])
def test_import_without_torch(monkeypatch, given, expected):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    if given:
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", given)
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], text=True, timeout=60)
    assert printed.split() == ["cpu_bf16", expected]
