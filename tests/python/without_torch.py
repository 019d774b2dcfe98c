"""Runs layers on other libraries' arrays, with torch hidden. Usage: DEVICE LIBRARY..."""

import os
import sys
from importlib import import_module

sys.modules["torch"] = None
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402

import moe_ep  # noqa: E402

DEVICE = sys.argv[1]
EXPERTS, HIDDEN, WIDTH, TOP_K, TOKENS = 4, 64, 32, 2, 9
random = np.random.default_rng(0)


def normal(*shape):
    return (random.normal(size=shape) / 4).astype(ml_dtypes.bfloat16)


W13, W2 = normal(EXPERTS, 2 * WIDTH, HIDDEN), normal(EXPERTS, HIDDEN, WIDTH)
X, IDS = normal(TOKENS, HIDDEN), random.integers(EXPERTS, size=(TOKENS, TOP_K), dtype="int32")
WEIGHTS = random.random((TOKENS, TOP_K), "float32")


def reference():
    gate, up = np.split(np.einsum("tkih,th->tki", W13[IDS].astype(float), X.astype(float)), 2, 2)
    middle = gate / (1 + np.exp(-gate)) * up
    return np.einsum("tkhi,tki,tk->th", W2[IDS].astype(float), middle, WEIGHTS)


def converter(library):
    module = import_module(library)
    if library == "jax":
        return lambda array: module.device_put(array, module.devices(DEVICE)[0])
    return module.asarray


def check(library, ranks):
    convert = converter(library)
    weights = [map(convert, np.split(w, ranks)) for w in (W13, W2)]
    packs = [moe_ep.MoEWeightPack(*pair) for pair in zip(*weights, strict=True)]
    x = convert(np.asfortranarray(X))
    t = moe_ep.MoEEpTensors(x, convert(IDS), convert(WEIGHTS))

    def work(bootstrap):
        backend = moe_ep.MegaConfig(moe_ep.AutoMegaMoeConfig(WIDTH, TOP_K, timeout_s=10))
        fleet = moe_ep.FleetParams(EXPERTS, 16, HIDDEN)
        layer = moe_ep.MoEEpLayer(bootstrap, fleet, packs[bootstrap.rank], backend=backend)
        layer.warmup()
        outputs = [layer(t), layer(moe_ep.MoEEpTensors(x, t.topk_ids, convert(-WEIGHTS)))]
        layer.check()
        return outputs

    expected = reference()
    for outputs in moe_ep.run_ranks(work, ranks, DEVICE):
        for sign, y in zip((1, -1), outputs, strict=True):
            assert (type(y), y.dtype, y.device) == (type(x), x.dtype, x.device), y
            values = np.asarray(y.get() if library == "cupy" else y).astype(float)
            assert np.linalg.norm(values - sign * expected) < 1e-2 * np.linalg.norm(expected)


for name in sys.argv[2:]:
    check(name, 1)
    check(name, 2)
    print(name, flush=True)
