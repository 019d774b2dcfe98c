"""Packed weights in the caller's memory, where an engine can count, offload and exchange them."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from layer_problem import Problem, same_bits
from moe_ep import Formula, MoEEpConfigError
from moe_ep.integrations.serving import packed_shape


def storage_for(layer, problem):
    size = layer.describe()["packed_weight_bytes"]
    return torch.empty(size, dtype=torch.uint8, device=problem.device).view(problem.experts, -1)


def test_calls_read_what_the_rows_hold(device, mode):
    """The widths end in a partial slab and step."""
    problem = Problem(device, mode, 1, 3, 2, 160, 96, biases=True)
    layer, t = problem.layer(), problem.batch(12)
    y, storage = layer(t), storage_for(layer, problem)
    labelled = replace(problem.pack, formula=Formula())
    assert packed_shape(labelled, problem.options) == storage.shape
    layer.move_weights_into(storage)
    assert same_bits(layer(t), y)

    storage.copy_(storage.roll(1, 0))
    assert same_bits(layer(replace(t, topk_ids=(t.topk_ids + 1) % 3)), y)

    storage.fill_(255)  # As a sleep that discards the weights may leave it.
    layer.update_weights(problem.pack)
    assert same_bits(layer(t), y)


def test_the_layer_keeps_the_memory_alive(device):
    problem = Problem(device, ranks=1)
    layer, t = problem.layer(), problem.batch(5)
    y, storage = layer(t), storage_for(layer, problem)
    layer.move_weights_into(storage)
    storage.data = torch.full_like(storage, 255)
    del storage
    gc.collect()
    others = [storage_for(layer, problem).fill_(255) for _ in range(4)]
    assert others and same_bits(layer(t), y)


def test_a_refusal_changes_nothing(device):
    problem = Problem(device, ranks=1)
    layer, t = problem.layer(), problem.batch(5)
    y, storage = layer(t), storage_for(layer, problem)
    layer.move_weights_into(storage)
    rows, size = storage.shape
    shifted = storage.new_empty(rows * size + 8)[8:].view(rows, size)
    for bad, message in [
        (storage[1:], rf"storage is uint8 \[7, {size}\] .* Pass uint8 \[8, {size}\] on {device}"),
        (storage.view(torch.int8), "storage is int8"),
        (storage.new_empty(size, rows).T, "has gaps"),
        (shifted, "not aligned to 64 bytes"),
        (storage, "overlaps"),
        (None, "storage"),
    ]:
        with pytest.raises(MoEEpConfigError, match=message):
            layer.move_weights_into(bad)
    assert same_bits(layer(t), y)


@pytest.mark.gpu
def test_a_captured_layer_refuses():
    problem = Problem("cuda", ranks=1)
    layer, t = problem.layer(), problem.batch(5)
    layer.warmup(t)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(t)
    with pytest.raises(MoEEpConfigError, match="Call it before the capture"):
        layer.move_weights_into(storage_for(layer, problem))


def test_a_destroy_that_is_refused_keeps_the_memory():
    """As when a signal's handler destroys the layer, whose call then goes on reading it."""
    problem = Problem("cpu", ranks=1)
    layer, t = problem.layer(), problem.batch(5)
    y, storage = layer(t), storage_for(layer, problem).numpy()
    layer.move_weights_into(storage)
    core, alive = layer._transformed.core, weakref.ref(storage)
    del storage

    def within_the_call():
        with pytest.raises(MoEEpConfigError, match="within one of its own calls"):
            core.destroy()
        assert alive() is not None

    traced = torch.empty_like(y)
    core.trace(t.hidden_states, t.topk_ids, t.topk_weights, traced, 0, 64, within_the_call)
    assert same_bits(traced, y)
    layer.destroy()
    assert alive() is None
