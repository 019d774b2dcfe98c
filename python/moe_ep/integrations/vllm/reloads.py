"""Keeps a bad reload from harming a served model.

vLLM reloads packed experts layer by layer, into new tensors of zeros, and others in place. By
itself it neither checks that a checkpoint fills them, nor puts the old ones back after an error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import inplace, layerwise, lifecycle
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from moe_ep.checkpoint.layouts import Place, expert_tensor
from moe_ep.integrations.parameters import PACKED
from moe_ep.integrations.rehearsal import loads
from moe_ep.integrations.updates import Stored, Update, UpdateError, Weights, parameters_of
from moe_ep.integrations.vllm.shared import SharedExpert
from moe_ep.integrations.vllm.support import integer_scheme

_logger = init_logger(f"vllm.{__name__}")

_UPDATES = ("reload_weights", "update_weights", "finish_weight_update")  # Methods of a worker.
_GUARD = "_moe_ep_guard"
_SOURCE = ("model", "model_weights", "revision")


class Guard:
    """Stands before the `load_weights` of a model that is built, and not yet loaded."""

    def __init__(self, model: Any) -> None:
        self._model, self._load = model, model.load_weights
        self._is_planned, self._packed = False, []
        self.source: list[Any] | None = None  # Of the last good checkpoint, once there is one.
        self.update = Update({}, partial(loads, model, self._load))
        self.local: dict[Place, Collection[int]] = {}
        for name, experts in model.named_modules():
            if isinstance(experts, RoutedExperts) and hasattr(experts.quant_method, "in_place"):
                self._add(experts)
                self._packed += [name] * (not experts.quant_method.in_place)
        vars(model).update({_GUARD: self, "load_weights": self._load_weights})

    def _add(self, experts: Any) -> None:
        found = expert_tensor(f"{experts.layer_name.removesuffix('.experts')}.experts.down_proj")
        if found is None or getattr(experts, "expert_substitution", None) is not None:
            return
        method, moe = experts.quant_method, experts.moe_config
        weight_format = "bf16" if method.uses_meta_device else method.weight_format
        whole = moe.num_logical_experts, moe.hidden_dim, moe.intermediate_size, weight_format
        traits = parameters_of(experts), moe.is_act_and_mul, moe.has_bias
        stored = self.update.layers[found.place] = Stored(*whole, *traits, *integer_scheme(method))
        # vLLM reloads redundant experts where they were at the start.
        local = experts._map_global_expert_id_to_local_expert_id
        self.local[found.place] = {
            slot % stored.count for slot in range(moe.num_experts) if local(slot) != -1
        }
        if method.shared is not None:
            names = frozenset(("weight", "weight_scale_inv"))
            shared = replace(stored, count=1, width=method.shared.width, parameters=names)
            self.update.layers[found.place._replace(is_shared=True)] = shared

    def _load_weights(self, weights: Weights, *arguments: Any, **keywords: Any) -> Any:
        if self.source is None:
            return self._load(self.update.learn(weights), *arguments, **keywords)
        with _restoring(self._model, UpdateError):
            loaded = self._load(self._noting(self.update.checked(weights)), *arguments, **keywords)
        if loaded is None:
            return None
        loaded = set(loaded)  # vLLM warns of each parameter that is not among them.
        return loaded | {f"{name}.{PACKED}" for name in self._packed}

    def _noting(self, weights: Weights) -> Weights:
        """A transfer that traces the loaders, on meta tensors, afterwards writes past them."""
        for name, tensor in weights:
            self._is_planned |= tensor.is_meta
            yield name, tensor

    def require_whole_update(self) -> None:
        update, self.update = self.update, self.update.anew()
        if not self._is_planned:
            update.require_whole_layers(self.local)

    def accept(self, model_config: Any) -> None:
        self.source = [getattr(model_config, name) for name in _SOURCE]


def guard_of(model: Any) -> Guard | None:
    guard: Guard | None = vars(model).get(_GUARD)
    return guard


def install_guards() -> None:
    """Checks a checkpoint or a list before anything is written, and a stream as it arrives."""
    from_disk, from_iterator = BaseModelLoader.reload_model, inplace.reload_weights_from_iterator
    finish_by_layer = layerwise.finalize_layerwise_processing
    finish = lifecycle.finish_direct_reload

    @wraps(from_disk)
    def reload_model(
        loader: Any, vllm_config: Any, model_config: Any, model: Any, **k: Any
    ) -> None:
        if (guard := guard_of(model)) is None or guard.source is None:
            from_disk(loader, vllm_config, model_config, model, **k)
            return
        try:
            if k.get("is_checkpoint_format", True):  # The files are mapped, so this reads headers.
                weights = loader.get_all_weights(model_config, model)
                guard.update.anew().add(weights).require_whole_model()
            from_disk(loader, vllm_config, model_config, model, **k)
        except Exception:  # A later reload without a path would come back to this one.
            for name, value in zip(_SOURCE, guard.source, strict=True):
                setattr(model_config, name, value)
            raise
        guard.accept(model_config)

    @wraps(from_iterator)
    def reload_weights_from_iterator(
        vllm_config: Any, model: Any, weights_iterator: Any, is_checkpoint_format: bool, **k: Any
    ) -> None:
        guard = guard_of(model)
        if guard and is_checkpoint_format and isinstance(weights_iterator, Sequence):
            guard.update.anew().add(weights_iterator).require_whole_layers(guard.local)
        with _restoring(model, Exception):
            from_iterator(vllm_config, model, weights_iterator, is_checkpoint_format, **k)

    @wraps(finish_by_layer)
    def check_and_finish(model: Any, *arguments: Any) -> None:
        with _restoring(model, UpdateError):
            if guard := guard_of(model):
                guard.require_whole_update()
            finish_by_layer(model, *arguments)

    @wraps(finish)
    def finish_and_check(model: Any, *arguments: Any) -> None:
        """The weights are written by now, and the dense layers need their last step."""
        finish(model, *arguments)
        if guard := guard_of(model):
            guard.require_whole_update()

    BaseModelLoader.reload_model = reload_model
    inplace.reload_weights_from_iterator = reload_weights_from_iterator
    layerwise.finalize_layerwise_processing = check_and_finish
    lifecycle.finish_direct_reload = finish_and_check
    MultiprocExecutor.collective_rpc = _hearing_every_worker(MultiprocExecutor.collective_rpc)
    for name in "initialize_layerwise_reload", "begin_direct_reload":
        setattr(lifecycle, name, _starting_anew(getattr(lifecycle, name)))


def _hearing_every_worker(ask: Any) -> Any:
    """vLLM stops reading at the first worker's error, and takes the rest for later answers."""

    @wraps(ask)
    def collective_rpc(
        executor: Any, method: Any, timeout: Any = None, args: Any = (), *more: Any, **k: Any
    ) -> Any:
        if method not in _UPDATES or k.get("non_block"):
            return ask(executor, method, timeout, args, *more, **k)
        answers = ask(executor, _answer_or_error, timeout, (method, *args), *more, **k)
        if errors := [error for _, error in answers if error]:
            raise RuntimeError(errors[0])
        return [answer for answer, _ in answers]

    return collective_rpc


def _answer_or_error(worker: Any, method: str, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return getattr(worker, method)(*arguments, **keywords), None
    except Exception as error:
        _logger.exception("%s failed.", method)
        return None, f"{type(error).__name__}: {error}"


def _starting_anew(begin: Any) -> Any:
    @wraps(begin)
    def begin_update(model: Any) -> None:
        if guard := guard_of(model):  # An earlier one may have been given up.
            guard.update = guard.update.anew()
        begin(model)

    return begin_update


@contextmanager
def _restoring(model: Any, kind: type[Exception]) -> Iterator[None]:
    """After such an error, the layers that were not yet reloaded get their tensors back."""
    try:
        yield
    except kind:
        for layer in model.modules():
            info = layerwise.get_layerwise_info(layer)
            if info.kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
                info.reset()
            if isinstance(method := getattr(layer, "quant_method", None), SharedExpert):
                method.forget_reload()
        layerwise.LOADING_LAYERS.clear()
        lifecycle._weight_update_active = False
        if guard := guard_of(model):
            guard.update = guard.update.anew()
        raise


def require_all_loaded(experts: Any, *, is_gated: bool, loads_scales: bool) -> None:
    """Refuses to pack zeros, whatever the tensors were called and whoever drives the reload."""
    info = layerwise.get_layerwise_info(experts)
    if info.kernel_tensors is None or not info.loaded_weights:
        return  # These were not loaded layer by layer.
    loaded: dict[tuple[str, Any], set[int]] = defaultdict(set)
    whole = set()
    for name, call in info.loaded_weights:
        expert = call.arguments.get("expert_id")
        if expert is None or call.arguments["loaded_weight"].dim() == 3:
            whole.add(name)
        else:
            local = experts._map_global_expert_id_to_local_expert_id(expert)
            loaded[name, call.arguments["shard_id"]].add(local)
    ends = ("weight", "weight_packed")
    scales = ("weight_scale", "weight_scale_inv", "weight_scale_2", "scales")
    for name, parameter in experts.named_parameters(recurse=False):
        if name in whole or not name.endswith(ends + scales if loads_scales else ends):
            continue
        for shard in ("w2",) if name.startswith("w2_") else ("w1", "w3") if is_gated else ("w1",):
            if missing := set(range(len(parameter))) - loaded[name, shard]:
                raise UpdateError(
                    f"The reload lacks {name} ({shard}) for {len(missing)} of the "
                    f"{len(parameter)} experts in {experts.layer_name}, which keeps its old ones. "
                    "Reload all of a layer's experts, in the format that the engine started with."
                )
