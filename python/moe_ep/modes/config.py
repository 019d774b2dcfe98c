"""What a layer computes. A layer reads and checks its config once, when it is built."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from moe_ep.backends.split.configs import NcclEpConfig, no_kernel
from moe_ep.options import AutoMegaMoeConfig as AutoMegaMoeConfig
from moe_ep.weights import MoEWeightPack


@dataclass
class MegaConfig:
    """Selects the mega path: the whole layer in one launch of `megakernel`.

    Attributes:
        megakernel: The config of a built-in kernel, or of one given to `register_mega_kernel`.
        quantize_input: False lets calls pass codes and their scales. See docs/emulation.md.
        preprocess_weights: False demands `transformed_weights`.
        transformed_weights: A preprocessor's result, in place of the layer's `weights`.
        weights_in_place: The layer keeps no weights. Each call passes `weights=`, which the kernel
            reads where they lie. For bf16, and for e4m3 with float32 scales.
        shared_expert: A pack of one expert that every rank runs on its own tokens, n times as wide
            as the routed ones. Every token takes it with a weight of 1, unless the batch has n more
            routes, to the ids E to E + n - 1. For `AutoMegaMoeConfig`.
    """

    megakernel: Any
    quantize_input: bool = True
    preprocess_weights: bool = True
    transformed_weights: Any = None
    weights_in_place: bool = field(default=False, kw_only=True)
    shared_expert: MoEWeightPack | None = field(default=None, kw_only=True)


@dataclass
class SplitConfig:
    """Selects the split path: dispatch and combine over `comm`, with `kernel` between them.

    Attributes:
        comm: `PeerConfig`, `NcclEpConfig`, `NvepConfig`, or the `backend_name` of one.
        kernel: The config of a built-in expert kernel, or of one given to `register_split_kernel`.
            Without one, a layer computes the experts of its weights as `AutoExpertsConfig` does. If
            it has none, or `dummy_moe_weights`, they are the identity.
    """

    comm: Any = field(default_factory=NcclEpConfig)
    kernel: Any = field(default_factory=no_kernel)
