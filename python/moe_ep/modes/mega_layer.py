"""The layer whose kernel does everything: it moves the tokens, runs the experts and sums."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import nullcontext
from numbers import Real
from typing import Any, NoReturn

from moe_ep import _core
from moe_ep.algo_knobs import (
    AlgoKnob,
    FleetAlgoKnobFaultTolerance,
    FleetAlgoKnobTopologyCapacity,
    index_knobs,
    list_knobs,
    masking_knob,
)
from moe_ep.backends.mega.backend import FusedKernel
from moe_ep.backends.mega.packed import LayerOptions, PackedExperts, telling_peers
from moe_ep.backends.mega.pairs import labelled_like, labels_of
from moe_ep.config import BootstrapConfig, FleetParams, require_type
from moe_ep.core import arrays
from moe_ep.core.caller import warn_caller
from moe_ep.core.calls import await_current_stream, on_stream, own_stream, refuse_capture
from moe_ep.core.comm.member import Member
from moe_ep.core.conversion import Conversion
from moe_ep.core.custom_op import (
    call_operator,
    call_operator_with_weights,
    wants_gradient,
    with_weights,
)
from moe_ep.core.kernel.base import MegaKernelBackend
from moe_ep.core.kernel.registry import create_mega_kernel
from moe_ep.core.kernel.workspace_pool import release_workspace, workspace_lock
from moe_ep.core.runtime import (
    MoEEpRuntimeHandle,
    bootstrap_moe_ep_runtime,
    can_start_runtime,
    finalize_moe_ep_runtime,
)
from moe_ep.core.torch_support import TorchTensor, device_name
from moe_ep.core.validation.weights import require_plug_in_fit, with_order
from moe_ep.errors import MoEEpConfigError, MoEEpFaultToleranceUnsupportedError
from moe_ep.modes.balancing import HeldExperts, no_built_in_experts
from moe_ep.modes.base import LayerBase, needs_operator
from moe_ep.modes.config import MegaConfig
from moe_ep.placement import summed_load
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

_DLPACK_CUDA = 2
_STEPS = ("validate_forward", "stage_inputs", "compute")


class MoEEpMegaLayer(LayerBase):
    """One rank's part of a fused layer, for inference. It keeps no reference to `weights`.

    Every rank builds its layers, and calls them, in the same order. Construction is collective: if
    one rank's arguments are bad, or differ from the others', every rank raises. Where the ranks
    have no way to meet yet, the layer connects on its first `forward` or `warmup`. Of the
    `fleet_knobs`, only `FleetAlgoKnobFaultTolerance` and `FleetAlgoKnobTopologyCapacity` have an
    effect.
    """

    _gpu: int | None
    _transformed: Any
    _release: weakref.finalize[[object], MoEEpMegaLayer]

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        fleet_params: FleetParams,
        weights: MoEWeightPack | None,
        backend: MegaConfig,
        *,
        fleet_knobs: Iterable[AlgoKnob] = (),
    ) -> None:
        super().__init__()
        require_type("bootstrap", bootstrap, BootstrapConfig)
        self._bootstrap, self._fleet_params = bootstrap, fleet_params
        self._stream = own_stream(bootstrap)
        self._runtime: MoEEpRuntimeHandle | None = None
        self._workspace: Any = None
        self._has_workspace = self._destroyed = False
        with telling_peers(bootstrap, getattr(backend, "megakernel", None)):
            require_type("backend", backend, MegaConfig)
            self._kernel: MegaKernelBackend = create_mega_kernel(backend.megakernel)
        try:
            self._take_knobs(list_knobs(fleet_knobs))
            self._build(weights, backend)
        except Exception as error:
            self._kernel.abandon(str(error))
            finalize_moe_ep_runtime(self._runtime)
            raise

    @property
    def supports_output_view(self) -> bool:
        """Whether `forward` takes `return_workspace_view=True`."""
        return self._kernel.supports_output_view

    def forward(
        self,
        t: MoEEpTensors,
        *_refused: NoReturn,
        weights: MoEWeightPack | None = None,
        return_workspace_view: bool = False,
    ) -> Tensor:
        """The experts' weighted sum for each token, as a new [T, H] tensor. Collective.

        On the GPU it only queues work, on torch's current stream unless the bootstrap names
        another, and can be captured in a CUDA graph. The next call raises what the device recorded.
        With `return_workspace_view`, the result may be overwritten by any like layer's next call.
        With `weights_in_place`, it takes `weights`: an expert for each of the rank's slots.
        """
        if _refused:
            return self._forward((t, *_refused))
        if return_workspace_view and not self._kernel.supports_output_view:
            raise MoEEpConfigError(
                "return_workspace_view is True, but this layer's supports_output_view is False; "
                "leave it out to get a new tensor."
            )
        if weights is not None:
            if needs_operator(t) or wants_gradient(weights):
                return call_operator_with_weights(self._number, t, weights)
            t = with_weights(t, weights)
        elif needs_operator(t):
            return call_operator(self._number, t, self._hidden_size)
        return self._forward(t, return_workspace_view)

    def warmup(
        self, t: MoEEpTensors | None = None, *, weights: MoEWeightPack | None = None
    ) -> None:
        """Connects, runs one call (on no tokens without `t`) and checks it. Collective."""
        refuse_capture("warmup", self._gpu)
        if t is None:
            if not self._quantize_input:
                raise MoEEpConfigError(
                    "t is None, but quantize_input is False; pass warmup a pre-quantised batch."
                )
            t = arrays.empty_batch(self._hidden_size, self._top_k, self._gpu)
        given: dict[str, Any] = {} if weights is None else {"weights": weights}
        self.forward(t, **given)
        self.check()

    def check(self) -> None:
        self._require_alive("check")
        self._kernel.check(self._workspace)

    def move_weights_into(self, storage: Tensor) -> None:
        """Holds the packed weights in the caller's uint8 [slots, bytes], and frees its own copy.

        Each row is a whole expert, and calls read whatever the rows hold then. So the caller's
        allocator can count, offload and restore them. Not collective, and before any capture.
        """
        core, own = self._experts_for("move_weights_into")
        assert isinstance(core, _core.MegaLayer)
        await_current_stream(own.gpu)
        # An alias keeps the memory alive even if the tensor is given other data.
        alias = storage.detach() if isinstance(storage, TorchTensor) else storage
        core.move_weights_into(alias, own.stream)

    def update_shared_expert(self, weights: MoEWeightPack) -> None:
        """As `update_weights`, for the config's `shared_expert`."""
        core, own = self._experts_for("update_shared_expert")
        assert isinstance(core, _core.MegaLayer)
        require_type("weights", weights, MoEWeightPack)
        await_current_stream(_core.gpu_of(weights))
        core.update_shared_expert(self._as_at_construction(weights), own.stream)

    @property
    def placement(self) -> Tensor:
        """int32 [W, slots] on the CPU: the expert in each slot of each rank, or -1."""
        return arrays.integer_tensor(self._packed("placement").core.placement(), "int32")

    def set_placement(self, placement: Tensor) -> None:
        """Moves and replicates experts in place; callers keep their ids, and graphs follow.

        Collective: all ranks pass the same, between the same two calls. A slot whose expert changes
        needs `update_weights`, just before or after; until then `forward` refuses.
        """
        refuse_capture("set_placement", self._gpu)
        self._packed("set_placement").set_placement(placement)

    def rebalance(
        self, load: Tensor | None = None, *, tolerance: float = _core.USUAL_TOLERANCE
    ) -> dict[str, Any]:
        """Evens out the ranks' work, by moving few experts between them. Captured graphs follow.

        Collective, between the same two calls. It plans as `plan_placement` does from the present
        placement, and resets `expert_load`. If it raises, no weights are lost; call it again.

        Args:
            load: As for `plan_placement`, and the same on all ranks. By default, the sum of their
                `expert_load`.
            tolerance: As for `plan_placement`.

        Returns:
            `moved`, the slots of all ranks that received an expert, and `imbalance_before` and
            `imbalance_after`, the busiest rank's share of the load over the mean.
        """
        refuse_capture("rebalance", self._gpu)
        packed = self._packed("rebalance")
        rendezvous = packed.member.rendezvous()
        with packed.member.telling_peers():
            require_type("tolerance", tolerance, Real)
            counts = None if load is None else summed_load(load)
        packed.member.await_own_stream()
        return packed.core.rebalance(rendezvous, counts, tolerance)

    def update_topology(
        self, bootstrap: BootstrapConfig, *, capacity: int | None = None
    ) -> list[int]:
        """Moves to another group, in which it is collective: there, new ranks build their layers.

        It waits for no rank of the old group, and a refusal changes nothing. The placement, the
        mask and the load start anew, and graphs must be captured again. A `capacity` takes the
        place of `FleetAlgoKnobTopologyCapacity`.

        Returns:
            The slots whose experts this rank did not hold. They need `update_weights`.
        """
        require_type("bootstrap", bootstrap, BootstrapConfig)
        refuse_capture("update_topology", self._gpu)
        with telling_peers(bootstrap, self._kernel._config):
            packed = self._packed("update_topology")
            ranks = None if capacity is None else FleetAlgoKnobTopologyCapacity(capacity).n
            epochs = self._epochs_after_reset(bootstrap.world_size)
        missing = packed.update_topology(bootstrap, ranks)
        self._bootstrap, self._stream = bootstrap, own_stream(bootstrap)
        self._earlier_epochs = epochs
        self._kernel.bind_ep_bootstrap(bootstrap)
        return missing

    def describe(self) -> dict[str, Any]:
        """The kernel that runs, its formats, its memory, and any change to the weights' values."""
        self._require_alive("describe")
        return self._kernel.describe()

    def destroy(self) -> None:
        """Waits for queued calls and frees the layer's memory. Not collective; repeatable.

        It then raises any recorded error that nothing has raised yet.
        """
        if self._destroyed:
            return
        refuse_capture("destroy", self._gpu)
        if self._has_workspace:
            self._release.detach()
        workspace, self._workspace, self._transformed = self._workspace, None, None
        self._destroyed, self._has_workspace, self._launch_directly = True, False, None
        try:
            self._kernel.destroy(workspace)
        finally:
            finalize_moe_ep_runtime(self._runtime)

    def _take_knobs(self, knobs: list[AlgoKnob]) -> None:
        kinds = (FleetAlgoKnobFaultTolerance, FleetAlgoKnobTopologyCapacity)
        own = [knob for knob in knobs if isinstance(knob, kinds)]
        self._fault_tolerance, kernel = masking_knob(own), self._kernel
        if isinstance(kernel, FusedKernel):
            capacity = index_knobs(own, "Fleet").get(FleetAlgoKnobTopologyCapacity)
            kernel.layer_options = LayerOptions(self._fault_tolerance, capacity and capacity.n)
        elif self._fault_tolerance.enabled:
            raise MoEEpFaultToleranceUnsupportedError(
                f"FleetAlgoKnobFaultTolerance is enabled, but the kernel {kernel.kernel_name()!r} "
                "cannot mask a failed rank; use a built-in kernel, or leave the knob out."
            )
        else:
            own = []
        if ignored := [type(knob).__name__ for knob in knobs if knob not in own]:
            warn_caller(f"These fleet_knobs have no effect on the mega path: {', '.join(ignored)}.")

    def _packed(self, method: str) -> PackedExperts:
        self._require_alive(method)
        if not isinstance(self._transformed, PackedExperts):
            raise no_built_in_experts(method, self._kernel.kernel_name())
        return self._transformed

    def _connection(self, method: str) -> Member | None:
        self._require_alive(method)
        packed = self._transformed
        return packed.member if isinstance(packed, PackedExperts) else None

    def _fixed_device(self) -> str | None:
        is_known = self._gpu is not None or isinstance(self._transformed, PackedExperts)
        return device_name(self._gpu) if is_known and not self._destroyed else None

    def _held_experts(self, method: str) -> HeldExperts:
        packed = self._packed(method)
        return packed.core, packed.member

    def _as_at_construction(self, weights: MoEWeightPack) -> MoEWeightPack:
        return with_order(weights, self._transformed.usual_order)

    def _masking(self) -> Member | None:
        return self._packed("A fault method").member if self._fault_tolerance.enabled else None

    def _build(self, weights: MoEWeightPack | None, backend: MegaConfig) -> None:
        kernel, bootstrap, fleet_params = self._kernel, self._bootstrap, self._fleet_params
        kernel.bind_ep_bootstrap(bootstrap)
        require_type("fleet_params", fleet_params, FleetParams)
        self._hidden_size = int(fleet_params.token_hidden_size)
        self._top_k = getattr(backend.megakernel, "top_k", 1)
        self._quantize_input = kernel.quantize_input = backend.quantize_input
        if backend.weights_in_place:
            if not isinstance(kernel, FusedKernel) or backend.transformed_weights is not None:
                raise MoEEpConfigError(
                    "weights_in_place is True, which takes a built-in kernel and no "
                    "transformed_weights; use AutoMegaMoeConfig with a MoEWeightPack."
                )
            kernel.layer_options = kernel.layer_options._replace(weights_in_place=True)
        if (shared := backend.shared_expert) is not None:
            require_type("shared_expert", shared, MoEWeightPack)
            if type(kernel) is not FusedKernel:
                raise MoEEpConfigError(
                    f"shared_expert is given, which the kernel {kernel.kernel_name()!r} does not "
                    "take; use AutoMegaMoeConfig."
                )
            await_current_stream(_core.gpu_of(shared))
            kernel.layer_options = kernel.layer_options._replace(shared_expert=shared)
        self._requirements = kernel.runtime_requirements(bootstrap)
        self._start_runtime()
        kernel.validate_init(bootstrap, fleet_params)

        if (given := backend.transformed_weights) is not None:
            if isinstance(kernel, FusedKernel):
                given = labelled_like(given, weights)
            self._require_fit(labels_of(given) or weights)
            kernel.validate_transformed_weights(given, bootstrap, fleet_params)
            self._transformed = kernel.adopt_transformed_weights(given, fleet_params)
        elif backend.preprocess_weights:
            require_type("weights", weights, MoEWeightPack)
            assert weights is not None
            kernel.validate_weights(weights, fleet_params)
            self._require_fit(weights)
            self._transformed = kernel.preprocess_weights(weights, fleet_params)
            given = weights.w13
        else:
            raise MoEEpConfigError(
                "preprocess_weights is False, but transformed_weights is None; pass a "
                "preprocessor's result as transformed_weights, or leave preprocess_weights at True."
            )
        self._gpu = _choose_gpu(bootstrap, given)
        if kernel.prepares_workspace_early:
            self._prepare_workspace()
        built_in = (getattr(type(kernel), step) is getattr(FusedKernel, step) for step in _STEPS)
        if all(built_in) and isinstance(self._transformed, PackedExperts):
            self._launch_directly = self._transformed.launch
            if self._quantize_input:
                pieces = kernel.describe()["shared_slots"]
                self._conversion = Conversion.of(fleet_params, self._top_k, pieces)

    def _require_fit(self, weights: object) -> None:
        """The core checks the weights of the built-in kernels."""
        if isinstance(weights, MoEWeightPack) and not isinstance(self._kernel, FusedKernel):
            place = self._bootstrap.rank, self._bootstrap.world_size
            require_plug_in_fit(self._kernel, weights, *place, self._fleet_params.num_experts)

    def _start_runtime(self) -> None:
        bootstrap = self._bootstrap
        wanted = self._runtime is None and self._requirements and bootstrap.auto_bootstrap
        if wanted and can_start_runtime(bootstrap):
            self._runtime = bootstrap_moe_ep_runtime(bootstrap, self._requirements)

    def _prepare_workspace(self) -> None:
        self._require_alive("forward")
        refuse_capture("Allocating the workspace", self._gpu)
        self._start_runtime()
        self._workspace = self._kernel.prepare_workspace(self._bootstrap, self._fleet_params)
        # The built-in kernels stage nothing in their workspace.
        stages = not isinstance(self._kernel, FusedKernel)
        self._workspace_lock = workspace_lock(self._workspace) if stages else nullcontext()
        self._has_workspace = True
        # A kernel's destroy may be collective, so the garbage collector only lets go.
        self._release = weakref.finalize(self, release_workspace, self._workspace)

    def _run(self, t: MoEEpTensors, wants_view: bool) -> Tensor:
        with on_stream(self._stream, self._gpu):
            fleet = self._fleet_params
            self._kernel.validate_forward(t, fleet, quantize_input=self._quantize_input)
            if not self._has_workspace:
                self._prepare_workspace()
            if not isinstance(t.hidden_states, TorchTensor):
                return arrays.launch_and_wait(self._launch, t, self._hidden_size, self._stream)
            return self._launch(t, None if wants_view else arrays.new_output(t, fleet))

    def _launch(self, t: MoEEpTensors, y: Tensor | None) -> Tensor:
        with self._workspace_lock:  # Another thread's layer must not stage over this batch.
            self._kernel.stage_inputs(t, self._workspace, quantize_input=self._quantize_input)
            return self._kernel.compute(self._workspace, self._transformed, output=y)

    def _require_alive(self, method: str) -> None:
        if self._destroyed:
            raise MoEEpConfigError(f"{method} was called on a destroyed layer; build a new one.")


def _choose_gpu(bootstrap: BootstrapConfig, weights: Any) -> int | None:
    """From the first tensor of `weights`, which may be nested, or may hide its tensors."""
    while isinstance(weights, tuple | list) and weights:
        weights = weights[0]
    if not hasattr(weights, "__dlpack_device__"):
        return bootstrap.device
    if isinstance(weights, TorchTensor) and not weights.is_cuda:
        return None  # torch would ask CUDA whether it is pinned, which a forked process cannot.
    kind, index = weights.__dlpack_device__()
    if kind != _DLPACK_CUDA:
        return None
    return int(index if bootstrap.device is None else bootstrap.device)
