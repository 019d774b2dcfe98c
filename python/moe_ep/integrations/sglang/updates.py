"""Refuses a weight update that does not fit the experts, before SGLang writes any of it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, wraps
from typing import Any

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.model_loader import loader

from moe_ep.checkpoint.layouts import Place
from moe_ep.integrations.rehearsal import loads
from moe_ep.integrations.updates import Update, UpdateError, Weights

_GUARD = "_moe_ep_guard"


class Guard:
    """Stands before the `load_weights` of a model that is built, and not yet loaded."""

    def __init__(self, model: Any) -> None:
        load = model.load_weights
        self.update = Update({}, partial(loads, model, load))

        @wraps(load)  # SGLang reads its attributes.
        def load_weights(weights: Weights, *arguments: Any, **keywords: Any) -> Any:
            watch = self.update.checked if self.update.layers else self.update.learn
            return load(watch(weights), *arguments, **keywords)

        vars(model).update({_GUARD: self, "load_weights": load_weights})


def start_guarding(model: Any) -> None:
    """For a loaded model. A draft numbers its layers anew, and is updated after its target."""
    if (guard := vars(model).get(_GUARD)) is None:
        return
    for experts in model.modules():
        if isinstance(experts, FusedMoE) and not experts.use_presharded_weights:
            stored = guard.update.layers[Place(experts.layer_id)] = experts.quant_method.stored
            # SGLang may convert a shared expert to MXFP4 as it loads it.
            if experts.num_fused_shared_experts == 1 and stored.format != "mxfp4":
                shared = replace(stored, count=1)
                guard.update.layers[Place(experts.layer_id, is_shared=True)] = shared


def install_guards() -> None:
    build, kind = loader._initialize_model, weight_updater.WeightUpdater
    begin, end = kind.begin_weight_update, kind.end_weight_update

    @wraps(build)
    def build_guarded(*arguments: Any, **keywords: Any) -> Any:
        model = build(*arguments, **keywords)
        if any(isinstance(module, FusedMoE) for module in model.modules()):
            Guard(model)
        return model

    @wraps(begin)
    def begin_anew(updater: Any) -> None:
        if guard := vars(updater.get_model()).get(_GUARD):
            guard.update = guard.update.anew()
        begin(updater)

    @wraps(end)
    def end_and_check(updater: Any, **keywords: Any) -> Any:
        error = end(updater, **keywords)
        try:
            if guard := vars(updater.get_model()).get(_GUARD):
                guard.update.require_whole_matrices()
        except UpdateError as refusal:
            return str(refusal)
        return error

    loader._initialize_model = build_guarded
    kind.begin_weight_update, kind.end_weight_update = begin_anew, end_and_check
    kind.update_weights_from_disk = _refusing(kind.update_weights_from_disk, _check_checkpoint)
    kind.load_weights_from_distributed = _refusing(kind.load_weights_from_distributed, _check_list)
    kind.update_weights_from_tensor = _refusing(kind.update_weights_from_tensor, None)


def _refusing(method: Any, check: Any) -> Any:
    """An exception would end SGLang's scheduler, or have it call the model's weights lost."""

    @wraps(method)
    def update_or_refuse(updater: Any, *arguments: Any, **keywords: Any) -> Any:
        guard = vars(updater.get_model()).get(_GUARD)
        try:
            if check and guard and guard.update.layers and not updater.load_rejection("update"):
                check(guard.update.anew(), updater, *arguments, **keywords)
            return method(updater, *arguments, **keywords)
        except UpdateError as refusal:
            return False, f"Nothing of this request was loaded. {refusal}"

    return update_or_refuse


def _check_list(update: Update, _: Any, named_tensors: Weights) -> None:
    update.add(named_tensors)


def _check_checkpoint(
    update: Update,
    updater: Any,
    model_path: str,
    load_format: str,
    weight_name_filter: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    """The files are mapped, so this reads their headers."""
    group = weight_updater.get_pp_stage_load_group()
    config = LoadConfig(load_format=load_format, load_group=group)
    reader = loader.get_model_loader(config, updater.model_config)
    if not isinstance(reader, loader.DefaultModelLoader):
        return  # SGLang refuses it.
    source = reader.Source.init_new(updater.model_config, updater.get_model())
    try:
        weights = reader._get_weights_iterator(replace(source, model_or_path=model_path))
        update.add(
            pair for pair in weights if not weight_name_filter or weight_name_filter(pair[0])
        )
    except UpdateError:
        raise
    except Exception as error:
        raise UpdateError(f"{model_path} cannot be read: {error}") from error
    if weight_name_filter is None:
        update.require_whole_model()
    else:
        update.require_whole_matrices()
