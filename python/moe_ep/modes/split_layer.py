"""The layer whose forward is three steps: dispatch, an expert kernel and combine."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from moe_ep import _core
from moe_ep.algo_knobs import AlgoKnob, FleetAlgoKnobTopologyCapacity, list_knobs, masking_knob
from moe_ep.backends.split.context import context_of
from moe_ep.backends.split.experts import CoreExperts
from moe_ep.backends.split.kernels import IdentityKernel, kernel_for
from moe_ep.config import BootstrapConfig, FleetParams, require_type
from moe_ep.core import arrays
from moe_ep.core.calls import (
    TOKEN_ALIGNMENT,
    choose_gpu,
    dense,
    on_stream,
    refuse_capture,
    refuse_oversize,
)
from moe_ep.core.comm.member import Member
from moe_ep.core.comm.options import FleetOptions, fleet_options
from moe_ep.core.conversion import WIDTH_MULTIPLE, Conversion
from moe_ep.core.kernel.base import SplitKernelBackend
from moe_ep.core.kernel.registry import create_split_kernel
from moe_ep.core.torch_support import TorchTensor, device_name, torch
from moe_ep.core.validation.common import (
    require_multiple,
    validate_fleet_weights,
    validate_split_forward_inputs,
)
from moe_ep.core.validation.weights import require_plug_in_fit
from moe_ep.errors import MoEEpConfigError
from moe_ep.modes.balancing import HeldExperts, no_built_in_experts
from moe_ep.modes.base import LayerBase
from moe_ep.modes.config import SplitConfig
from moe_ep.tensors import EXTRAS, MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

_STAGES = ("dispatch", "compute", "combine")


class MoEEpSplitLayer(LayerBase):
    """One rank's part of a layer, for inference. `backend` is a `SplitConfig`, or else just its
    `comm`.

    Every rank builds its layers, and calls them, in the same order. Construction is collective: if
    one rank's arguments are bad, or differ from the others', every rank raises. A layer that does
    not know its group or its device yet connects on its first `forward` or `warmup`.

    Attributes:
        enable_timing: Makes `forward` wait for the device and fill `last_timings_ms`.
        last_timings_ms: The milliseconds of "dispatch", "compute" and "combine".
    """

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        fleet_params: FleetParams,
        weights: MoEWeightPack | None,
        fleet_knobs: Iterable[AlgoKnob] = (),
        backend: object = "nccl_ep",
    ) -> None:
        super().__init__()
        config = backend if isinstance(backend, SplitConfig) else SplitConfig(comm=backend)
        timeout_s = self._timeout_s = getattr(config.kernel, "timeout_s", FleetOptions.timeout_s)
        self._member, self._params = Member(bootstrap, timeout_s), fleet_params
        self._layer: _core.SplitLayer | None = None
        self.enable_timing = False
        self.last_timings_ms: dict[str, float] = {}
        with self._member.telling_peers():
            kernel = create_split_kernel(kernel_for(config.kernel, weights))
            knobs = self._knobs = list_knobs(fleet_knobs)
            self._member.fault_tolerance = masking_knob(knobs)
            require_type("fleet_params", fleet_params, FleetParams)
            self._hidden_size = int(fleet_params.token_hidden_size)
            if isinstance(kernel, CoreExperts):  # First, as the fleet asks for less padding.
                require_multiple("token_hidden_size", self._hidden_size, WIDTH_MULTIPLE)
            options = fleet_options(bootstrap, fleet_params, config.comm, knobs, timeout_s)
            if isinstance(kernel, CoreExperts):
                options = kernel.bind_fleet(options)
            self._options = options
            self._prepare(kernel, weights)
        self._kernel: SplitKernelBackend | None = kernel
        self._in_core = type(kernel).compute in (CoreExperts.compute, IdentityKernel.compute)
        if isinstance(kernel, CoreExperts):
            self._conversion = Conversion.of(fleet_params)
        self._packs = (
            type(kernel).pack_dispatch_payload is not SplitKernelBackend.pack_dispatch_payload
        )
        if self._member.can_join:
            self._connect()
        else:
            self._member.defer(self._connect)

    def warmup(self, t: MoEEpTensors | None = None) -> None:
        """Connects, runs one call and checks it, so that calls with its K can be captured.

        Collective. Without `t` the call has no tokens, and the K of the kernel's config, or 1.
        """
        gpu = self._member.gpu
        refuse_capture("warmup", gpu)
        if t is None:
            if not (self._layer or self._member.has_device):
                raise MoEEpConfigError(
                    "t is None, but the layer has no device yet; pass warmup a batch, or pass "
                    "BootstrapConfig a device."
                )
            kernel = self._live_kernel("warmup")
            top_k = (isinstance(kernel, CoreExperts) and kernel.top_k) or 1
            t = arrays.empty_batch(self._hidden_size, top_k, gpu)
        self.forward(t)
        self.check()

    @property
    def placement(self) -> Tensor:
        """int32 [W, L] on the CPU: the expert in each slot of each rank, which never changes."""
        bootstrap = self._member.bootstrap
        local = int(self._params.num_experts // self._options.ranks(bootstrap))
        rows = [list(range(r * local, (r + 1) * local)) for r in range(bootstrap.world_size)]
        return arrays.integer_tensor(rows, "int32")

    def set_placement(self, placement: Tensor) -> None:
        """Raises: only a mega layer moves experts."""
        raise MoEEpConfigError(
            "set_placement was called on a split layer, whose experts do not move. Build the layer "
            "with a MegaConfig, or move weights with update_weights and remap topk_ids."
        )

    def rebalance(self, load: Tensor | None = None, **options: float) -> NoReturn:
        """Raises: only a mega layer moves experts."""
        raise MoEEpConfigError(
            "rebalance was called on a split layer, whose experts do not move. Build the layer "
            "with a MegaConfig."
        )

    def update_topology(
        self, bootstrap: BootstrapConfig, *, capacity: int | None = None
    ) -> list[int]:
        """As a mega layer's, for built-in experts and for kernels without weights."""
        earlier, params, timeout_s = self._member, self._params, self._timeout_s
        member = Member(bootstrap, timeout_s)
        member.fault_tolerance = earlier.fault_tolerance
        refuse_capture("update_topology", earlier.gpu)
        with member.telling_peers():
            kernel, knobs = self._live_kernel("update_topology"), self._knobs
            if capacity is not None:
                knobs = [*knobs, FleetAlgoKnobTopologyCapacity(capacity)]
            options = fleet_options(bootstrap, params, self._options.transport, knobs, timeout_s)
            options = replace(options, format=self._options.format)
            epochs = self._epochs_after_reset(bootstrap.world_size)
            if isinstance(kernel, CoreExperts):
                kernel = kernel.regrouped(bootstrap, options)
            elif kernel.requires_weights():
                raise no_built_in_experts("update_topology", kernel.kernel_name())
            else:
                kernel.validate_init(bootstrap, params)
        if kernel.requires_weights() or (earlier.has_device and not member.has_device):
            member.settle_on(earlier.gpu)
        layer = self._join(member, options, kernel) if member.can_join else None
        # The old buffers go last, so that a refused update leaves the layer as it was.
        self._member, self._knobs, self._options = member, knobs, options
        self._kernel, self._layer, self._earlier_epochs = kernel, layer, epochs
        if layer is None:
            member.defer(self._connect)
        return kernel.experts.missing_slots() if isinstance(kernel, CoreExperts) else []

    def describe(self) -> dict[str, Any]:
        """The transport and its memory; for built-in experts, also what a mega layer tells."""
        kernel = self._live_kernel("describe")
        return {
            "kernel": kernel.kernel_name(),
            "device": self._fixed_device(),
            "transport": self._options.transport,
            "layout": self._options.layout,
            "fleet_bytes": self._layer.fleet_bytes() if self._layer else 0,
        } | (kernel.describe() if isinstance(kernel, CoreExperts) else {})

    def destroy(self) -> None:
        """Waits for queued calls and frees the layer's memory. Not collective; repeatable.

        It then raises any recorded error that nothing has raised yet.
        """
        refuse_capture("destroy", self._member.gpu)
        try:
            if self._layer:
                self._layer.destroy()
        finally:
            self._kernel = None

    def _run(self, t: MoEEpTensors, wants_view: bool) -> Tensor:
        if not (t.scales is t.fc1_alpha is t.fc2_alpha is t.fc1_norm_const is None):
            given = next(name for name in EXTRAS if getattr(t, name) is not None)
            raise MoEEpConfigError(f"{given} is given, but a split layer reads none; leave it out.")
        self._live_kernel("forward")
        if not self._layer:
            self._member.connect_deferred(t.hidden_states, "hidden_states")
        layer, member = self._layer, self._member
        assert layer is not None
        with on_stream(member.own_stream, member.gpu):
            if isinstance(t.hidden_states, TorchTensor):
                return self._launch(layer, t)
            launch = partial(self._launch, layer)
            return arrays.launch_and_wait(launch, t, self._hidden_size, member.own_stream)

    def _launch(self, layer: _core.SplitLayer, t: MoEEpTensors, y: Tensor = None) -> Tensor:
        refuse_oversize(t, self._params)
        x, payload = dense(t.hidden_states, TOKEN_ALIGNMENT), None
        if self._packs:
            validate_split_forward_inputs(x, t.topk_ids, t.topk_weights, self._params)
            payload = dense(self._live_kernel("forward").pack_dispatch_payload(x), TOKEN_ALIGNMENT)
        if y is None:
            y = torch.empty_like(x)
        ids, weights = dense(t.topk_ids), dense(t.topk_weights)
        compute, timed = None if self._in_core else self._compute, bool(self.enable_timing)
        timings = layer.forward(x, ids, weights, y, self._member.stream, payload, compute, timed)
        if timings:
            self.last_timings_ms = dict(zip(_STAGES, timings, strict=True))
        return y

    def _prepare(self, kernel: SplitKernelBackend, weights: MoEWeightPack | None) -> None:
        bootstrap = self._member.bootstrap
        ranks = self._options.ranks(bootstrap)
        if weights is not None:
            validate_fleet_weights(weights, self._params, ranks)
        kernel.validate_init(bootstrap, self._params)
        if kernel.requires_weights():
            if weights is None:
                raise MoEEpConfigError(
                    f"weights is None, but the kernel {kernel.kernel_name()!r} computes with "
                    "weights; pass a MoEWeightPack."
                )
            if not isinstance(kernel, CoreExperts):
                require_plug_in_fit(
                    kernel, weights, bootstrap.rank, ranks, self._params.num_experts
                )
            self._member.settle_on(choose_gpu(bootstrap, weights))
            kept = kernel.preprocess_weights(weights, self._params)
            if kernel._transformed_weights is None:
                kernel._transformed_weights = kept

    def _connect(self, gpu: int | None = None) -> None:
        if self._kernel is not None and not self._layer:
            self._layer = self._join(self._member, self._options, self._kernel, gpu)

    def _join(
        self,
        member: Member,
        options: FleetOptions,
        kernel: SplitKernelBackend,
        gpu: int | None = None,
    ) -> _core.SplitLayer:
        rendezvous = member.join(gpu)
        held = kernel.experts if isinstance(kernel, CoreExperts) else None
        experts, name = held if self._in_core else None, kernel.kernel_name()
        layer = _core.SplitLayer(rendezvous, self._params, options, member.gpu, experts, name, held)
        member.core = layer
        return layer

    def _compute(self, received: _core.Received) -> Tensor:
        rows = int(self._params.max_tokens_per_rank * self._options.ranks(self._member.bootstrap))
        results = self._live_kernel("forward").compute(context_of(received, rows, self._params))
        return dense(results, TOKEN_ALIGNMENT)

    def _masking(self) -> Member | None:
        return self._member if self._options.masks_ranks else None

    def _connection(self, method: str) -> Member:
        self._live_kernel(method)
        return self._member

    def _fixed_device(self) -> str | None:
        is_known = self._layer or self._member.has_device
        return device_name(self._member.gpu) if is_known and self._kernel is not None else None

    def _held_experts(self, method: str) -> HeldExperts:
        kernel = self._live_kernel(method)
        if not isinstance(kernel, CoreExperts):
            raise no_built_in_experts(method, kernel.kernel_name())
        return kernel.experts, self._member

    def _as_at_construction(self, weights: MoEWeightPack) -> MoEWeightPack:
        assert isinstance(self._kernel, CoreExperts)
        return self._kernel.for_the_core(weights)

    def _live_kernel(self, method: str) -> SplitKernelBackend:
        if self._kernel is None:
            raise MoEEpConfigError(f"{method} was called on a destroyed layer; build a new one.")
        return self._kernel
