"""The built-in mega kernel, registered as any plug-in is."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from moe_ep import _core
from moe_ep.backends.mega.buffer import SymmBuffer
from moe_ep.backends.mega.packed import (
    LayerOptions,
    PackedExperts,
    construction_timeout,
    tell_peers,
)
from moe_ep.backends.mega.pairs import pack_of_pairs
from moe_ep.backends.mega.tuning import validate_knobs
from moe_ep.config import BootstrapConfig, FleetParams, require_type
from moe_ep.core.kernel.base import MegaKernelBackend
from moe_ep.core.kernel.registry import register_mega_kernel
from moe_ep.errors import MoEEpConfigError
from moe_ep.options import AutoMegaMoeConfig
from moe_ep.placement import first_experts
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack


def validate_config(config: Any, kind: type[Any], quantize_input: bool, takes_codes: bool) -> None:
    """The checks of a built-in kernel's config that the core does not make."""
    require_type("megakernel", config, kind)
    if not quantize_input and not takes_codes:
        raise MoEEpConfigError(
            f"quantize_input is {quantize_input!r}, but the kernel {kind.kernel_name!r} takes only "
            "bf16 tokens; leave it at True."
        )
    validate_knobs(getattr(config, "knobs", None))


@register_mega_kernel(AutoMegaMoeConfig.kernel_name)
class FusedKernel(MegaKernelBackend):
    """The fused kernel. Its ranks meet as the weights are packed, which is thus collective."""

    prepares_workspace_early = True
    formula = w13_order = None

    layer_options = LayerOptions()
    """The layer sets them before `validate_init`."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._experts: PackedExperts | None = None
        self._packing_began = False
        self._staged = threading.local()  # Several threads may call one layer.

    @classmethod
    def kernel_name(cls) -> str:
        return AutoMegaMoeConfig.kernel_name

    def runtime_requirements(self, bootstrap: BootstrapConfig) -> frozenset[str]:
        return frozenset()

    def validate_init(self, bootstrap: BootstrapConfig, fleet_params: FleetParams) -> None:
        capacity = self.layer_options.capacity
        _core.validate_config(fleet_params, self._options(), bootstrap.world_size, capacity)

    def validate_weights(self, weights: MoEWeightPack, fleet_params: FleetParams) -> None:
        """The core checks them as it packs them."""

    def preprocess_weights(self, weights: MoEWeightPack, fleet_params: FleetParams) -> Any:
        arguments = self._bound_bootstrap(), fleet_params, weights, self._options()
        self._packing_began = True
        timeout_s = construction_timeout(self._config)
        self._experts = PackedExperts(*arguments, timeout_s, self.layer_options)
        self.layer_options = self.layer_options._replace(shared_expert=None)  # It has been copied.
        return self._experts

    def validate_transformed_weights(
        self, transformed_weights: Any, bootstrap: BootstrapConfig, fleet_params: FleetParams
    ) -> None:
        ranks = self.layer_options.capacity or bootstrap.world_size
        local_experts = len(first_experts(fleet_params.num_experts, ranks, bootstrap.rank))
        hidden_size = fleet_params.token_hidden_size
        pack_of_pairs(transformed_weights, self._options(), hidden_size, local_experts)

    def adopt_transformed_weights(self, transformed_weights: Any, fleet_params: FleetParams) -> Any:
        pack = pack_of_pairs(transformed_weights, self._options(), fleet_params.token_hidden_size)
        return self.preprocess_weights(pack, fleet_params)

    def abandon(self, reason: str) -> None:
        if not self._packing_began:
            tell_peers(self._bound_bootstrap(), self._config, reason)

    def _workspace_pool_key(self, fleet_params: FleetParams) -> Hashable | None:
        if self._experts is None:
            return None
        config = self._config
        return self._experts.gpu, fleet_params, config.intermediate_size, config.top_k

    def _allocate_workspace(self, fleet_params: FleetParams) -> SymmBuffer:
        bootstrap = self._bound_bootstrap()
        gpu = bootstrap.device if self._experts is None else self._experts.gpu
        return SymmBuffer(bootstrap, fleet_params, gpu, with_output=self.supports_output_view)

    def stage_inputs(self, t: MoEEpTensors, workspace: Any, *, quantize_input: bool) -> None:
        """The kernel reads the batch where it lies."""
        self._staged.batch = t

    def compute(self, workspace: Any, transformed_weights: Any, *, output: Tensor | None) -> Tensor:
        t = self._staged.__dict__.pop("batch", None)
        if t is None:
            raise RuntimeError("compute has no batch; call stage_inputs before each compute.")
        if output is None:
            t, output = workspace.view_for(t)
        if type(transformed_weights) is PackedExperts:
            transformed_weights.launch(t, output)
        else:
            workspace.run(transformed_weights, self._config, lambda _: self._options(), t, output)
        return output

    def check(self, workspace: Any) -> None:
        if self._experts is not None:
            self._experts.check()
        if workspace is not None:
            workspace.check()

    def describe(self) -> dict[str, Any]:
        return super().describe() if self._experts is None else self._experts.core.describe()

    def destroy(self, workspace: Any) -> None:
        try:
            if self._experts is not None:
                self._experts.destroy()
        finally:
            super().destroy(workspace)

    def _resolve(self) -> AutoMegaMoeConfig:
        """The options that the config stands for."""
        config: AutoMegaMoeConfig = self._config
        validate_config(config, AutoMegaMoeConfig, self.quantize_input, takes_codes=False)
        return config

    def _options(self) -> AutoMegaMoeConfig:
        options, timeout_ms = self._resolve(), self.layer_options.fault_tolerance.timeout_ms
        return replace(options, timeout_s=timeout_ms / 1000) if timeout_ms else options
