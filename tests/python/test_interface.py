"""Every name, submodule and default that code written for flashinfer.moe_ep may use.

test_records.py holds the records of the mega path, and test_named_configs.py its kernels' configs.
"""

import dataclasses
import inspect
import re
from importlib import import_module

import pytest

import moe_ep

WEIGHTS = "weights, *, intermediate_size, hidden_size"
CLAMPS = "gate_up_clamp=None, activation_clamp=None"
BATCH = "hidden_states, topk_ids, topk_weights, fleet_params"
BOOTSTRAP = ["validate_bootstrap_world_size", "validate_bootstrap_process_group_ready"]

# Each module's names, which the root exports too. We may add keyword-only parameters with defaults.
EXPORTED = {
    "config": [
        *("BootstrapConfig", "FleetParams", "EpAlgorithm", "EpLayout", "QuantType"),
        "HandleParams(topk_ids)",
        "DispatchInputParams(x)",
        "CombineInputParams(x, out=None)",
        "CombineOutput(x)",
        "DispatchOutput(expert_tensors, num_tokens, recv_topk_idx=None, recv_topk_weights=None, "
        "expert_counts=None, recv_total_counter=None, expert_scales=None)",
    ],
    "algo_knobs": [
        "AlgoKnob",
        "FleetAlgoKnobQuantization(quants=frozenset())",
        "FleetAlgoKnobNumChannelsPerRank(n)",
        "FleetAlgoKnobNumQpsPerRank(n)",
        "FleetAlgoKnobRdmaBufferSize(bytes_)",
        "FleetAlgoKnobTopologyCapacity(n)",
        "FleetAlgoKnobAllocator(torch_caching=False, alloc_fn=0, free_fn=0, context=0)",
        "FleetAlgoKnobFaultTolerance(enabled=True, timeout_ms=0, reconcile_timeout_s=30.0, "
        "coordinator_takeover_s=10.0)",
        "HandleAlgoKnobUserStream(stream)",
        "HandleAlgoKnobSplitOperation()",
        "HandleAlgoKnobTopKWeights(weights)",
        "HandleAlgoKnobNumReceivedTokens(target)",
    ],
    "weights": [
        *("MoEWeightPack", "UnquantizedMoEWeights", "PrequantizedMoEWeights"),
        "dummy_moe_weights(*, num_local_experts, hidden, intermediate=1, device='cpu')",
    ],
    "tensors": ["MoEEpTensors"],
    "errors": [
        *("MoEEpConfigError", "MoEEpArchError", "MoEEpNotBuiltError", "MoEEpTransportError"),
        *("MoEEpFaultToleranceUnsupportedError", "MoEEpRankEvictedError"),
    ],
    "layer": ["MoEEpLayer"],
    "modes.config": ["MegaConfig", "SplitConfig"],
    "modes.mega_layer": ["MoEEpMegaLayer"],
    "modes.split_layer": [
        "MoEEpSplitLayer(bootstrap, fleet_params, weights, fleet_knobs=(), backend='nccl_ep')"
    ],
    "core.bootstrap_utils": [
        "bootstrap_comm_group(bootstrap)",
        "bootstrap_ep_rank_world(bootstrap)",
        "bootstrap_ep_world_size(bootstrap)",
    ],
    "core.runtime": [
        "ensure_moe_ep_cuda_device(bootstrap)",
        "bootstrap_moe_ep_runtime(bootstrap, requirements)",
        "finalize_moe_ep_runtime(handle)",
    ],
    "core.validation.common": [
        *("MoEEpConfigError", "MoEEpArchError", "validate_mega_arch()"),
        *(f"{name}(bootstrap)" for name in [*BOOTSTRAP, "ensure_bootstrap_dist_validated"]),
        "validate_arch_for_backend(backend)",
        "validate_fleet_params(params, backend, world_size, quant=None, topology_capacity=None, "
        "fault_tolerance=None)",
        "validate_fleet_weights(weights, params, world_size)",
        "validate_mega_fleet_params(params, world_size, *, intermediate_size, top_k, "
        "alignment=128)",
        f"validate_split_forward_inputs({BATCH})",
        f"validate_mega_forward_inputs({BATCH}, *, top_k, quantize_input, scales=None)",
    ],
    "core.comm.fleet": [
        "Fleet",
        "create_fleet(bootstrap, params, algo_knobs=(), backend='nccl_ep')",
    ],
    "core.comm.handle": ["Handle"],
    "core.comm.fault_tolerance": [],
    "core.kernel.base": [
        "SplitKernelContext(expert_tensors, num_tokens, fleet_params, recv_topk_idx=None, "
        "recv_topk_weights=None)"
    ],
    "core.kernel.workspace_pool": [],
    "tune": [],
    "": [
        "NcclEpConfig(backend_name='nccl_ep')",
        "NCCLEPConfig(backend_name='nccl_ep')",
        "NvepConfig(backend_name='nixl_ep')",
        "IdentityConfig(kernel_name='identity')",
        "FusedMoeKernelConfig(moe_config, kernel_name='fused_moe')",
        "Sm100_Mxfp8_Mxfp4_Bf16_Cutedsl_SplitConfig(kernel_name='sm100_mxfp8_mxfp4_bf16_cutedsl', "
        "enable_pdl=True, tactic=None, mxfp8_dispatch=False)",
        *("run_split_kernel(config, ctx)", "kernel_requires_weights(config)"),
        *("have_nccl_ep()", "have_nixl_ep()", "available_backends()"),
        "supports_fault_tolerance(backend)",
        f"preprocess_mega_weights({WEIGHTS})",
        f"preprocess_bf16_cutedsl_mega_weights({WEIGHTS})",
        f"preprocess_mxfp8_cutedsl_mega_weights({WEIGHTS}, kind='mxfp8_e4m3', {CLAMPS})",
        f"preprocess_nvfp4_cutedsl_mega_weights({WEIGHTS}, {CLAMPS})",
        f"preprocess_sm90_pull_fp8_mega_weights({WEIGHTS}, kind='fp8_e4m3', "
        "fp8_scale_mode='per_tensor', fc1_activation_dequant_scale=1.0, "
        "fc2_activation_dequant_scale=1.0)",
        f"preprocess_sm90_push_fp8_mega_weights({WEIGHTS}, num_local_experts, fuse_fc1_epilogue)",
    ],
}
MEMBERS = {
    "core.kernel.registry": [
        "register_mega_kernel(name, *, deprecated_aliases=())",
        "register_split_kernel(name)",
        *(f"create_{kind}_kernel(config)" for kind in ("mega", "split")),
        *(f"is_{kind}_kernel_config(config)" for kind in ("mega", "split")),
    ],
    "core.kernel.base:MegaKernelBackend": [
        *("kernel_name()", "ep_rank", "ep_world_size", "ep_comm_group", "supports_output_view"),
        *("bind_ep_bootstrap(bootstrap)", "runtime_requirements(bootstrap)"),
        "validate_init(bootstrap, fleet_params)",
        "preprocess_weights(weights, fleet_params)",
        "validate_transformed_weights(transformed_weights, bootstrap, fleet_params)",
        "validate_forward(t, fleet_params, *, quantize_input)",
        "prepare_workspace(bootstrap, fleet_params)",
        "stage_inputs(t, workspace, *, quantize_input)",
        "compute(workspace, transformed_weights, *, output)",
        *("_allocate_workspace(fleet_params)", "_workspace_pool_key(fleet_params)"),
        "destroy(workspace)",
    ],
    "core.kernel.base:SplitKernelBackend": [
        *("kernel_name()", "requires_weights()", "validate_init(bootstrap, fleet_params)"),
        *("preprocess_weights(weights, fleet_params)", "pack_dispatch_payload(x)", "compute(ctx)"),
    ],
    "core.comm.fleet:Fleet": [
        *("create_handle(params, algo_knobs=())", "update_topology(bootstrap, algo_knobs=())"),
        *("destroy()", "supports_fault_tolerance", "active_mask_epoch", "query_fault()"),
        *("query_active_mask(out=None)", "set_active_mask(mask)", "clear_faults(*, readmit=False)"),
        "reconcile_active_mask(*, timeout_s=None)",
    ],
    "core.comm.handle:Handle": [
        *("dispatch(params)", "combine(params)", "complete()", "destroy()"),
        *("dispatch_send_only(params)", "dispatch_recv_only()"),
    ],
    "config:DispatchOutput": ["get_num_tokens()"],
    "modes.split_layer:MoEEpSplitLayer": ["forward(t)", "destroy()"],
    "modes.mega_layer:MoEEpMegaLayer": [
        *("forward(t, *, return_workspace_view=False)", "warmup(t=None)", "destroy()"),
        "supports_output_view",
    ],
}
KERNELS = {
    "sm100.bf16_bf16_bf16_cutedsl": "bf16 Bf16Cutedsl bf16_cutedsl_",
    "sm100.fp8_fp4_bf16_deepgemm": "fp8_fp4 DeepGemm ",
    "sm100.mxfp8_mxfp8_bf16_cutedsl": "mxfp8 Mxfp8Cutedsl mxfp8_cutedsl_",
    "sm100.nvfp4_nvfp4_bf16_cutedsl": "nvfp4 Nvfp4Cutedsl nvfp4_cutedsl_",
    "sm90.fp8_fp8_bf16_pull_cutedsl": "sm90_pull_fp8 Sm90PullFp8 sm90_pull_fp8_",
    "sm90.fp8_fp8_bf16_push_cuda": "sm90_push_fp8 Sm90PushFp8 sm90_push_fp8_",
}


def find(place):
    module, _, member = place.partition(":")
    found = import_module(f"moe_ep.{module}".rstrip("."))
    return getattr(found, member) if member else found


def assert_has(owner, entry):
    name, _, wanted = entry.partition("(")
    member = getattr(owner, name)
    if wanted:
        listed = re.findall(r"\w+", wanted)
        parameters = [
            p.replace(annotation=p.empty)
            for p in inspect.signature(member).parameters.values()
            if p.name not in ("self", "_refused")
            and (p.name in listed or p.kind != p.KEYWORD_ONLY or p.default is p.empty)
        ]
        assert f"{name}{inspect.Signature(parameters)}" == entry
    return name


@pytest.mark.parametrize("place", EXPORTED)
def test_exported_names(place):
    module = find(place)
    for entry in EXPORTED[place]:
        name = assert_has(module, entry)
        assert name in moe_ep.__all__
        assert getattr(moe_ep, name) is getattr(module, name)


@pytest.mark.parametrize("place", MEMBERS)
def test_members(place):
    for entry in MEMBERS[place]:
        assert_has(find(place), entry)


@pytest.mark.parametrize("path", KERNELS)
def test_kernel_modules(path):
    module = find(f"backends.mega.kernel.{path}")
    name, old_class, preprocessor = KERNELS[path].split(" ")
    config = getattr(moe_ep, f"{old_class}MegaMoeConfig")
    assert getattr(module, config.__name__) is config
    assert config.kernel_name == path.replace(".", "_")
    wanted = getattr(moe_ep, f"preprocess_{preprocessor}mega_weights")
    assert module.preprocess_mega_weights is wanted
    sizes = "num_total_experts, num_max_tokens, num_topk, hidden, intermediate, rank, world_size"
    assert_has(module, f"get_symm_buffer_for_{name}_mega_moe({sizes}, **options)")
    arguments = "y, transformed_l1, transformed_l2, symm_buffer, *, num_tokens=None"
    assert_has(module, f"{name}_mega_moe({arguments}, **options)")


def test_values_and_kinds():
    assert {m.name: m.value for m in moe_ep.EpAlgorithm} == {"LOW_LATENCY": 0, "HIGH_THROUGHPUT": 1}
    assert {m.name: m.value for m in moe_ep.EpLayout} == {"EXPERT_MAJOR": 1, "RANK_MAJOR": 2}
    assert [m.value for m in moe_ep.QuantType] == ["fp8e4m3", "fp8e5m2", "nvfp8", "ue8m0"]
    assert moe_ep.SplitConfig() == moe_ep.SplitConfig(
        moe_ep.NcclEpConfig(), moe_ep.IdentityConfig()
    )
    assert inspect.isabstract(moe_ep.Fleet) and inspect.isabstract(moe_ep.Handle)
    for name in moe_ep.__all__:
        if dataclasses.is_dataclass(record := getattr(moe_ep, name)):
            is_config = name.endswith("Config") and name not in (
                "BootstrapConfig",
                "MoEModelConfig",
            )
            assert record.__dataclass_params__.frozen != (is_config or name == "MoEEpTensors"), name
