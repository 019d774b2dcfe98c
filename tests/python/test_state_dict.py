"""Reading a layer's weights back, saving and loading them, and moving a module that holds one."""

import hashlib
import io
import warnings
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from either_path import PathProblem, each_path
from format_oracle import as_bytes, expert_matrix
from layer_problem import Problem, map_tensors, same_bits
from moe_ep import (
    BootstrapConfig,
    Formula,
    MoEEpConfigError,
    MoEEpLayer,
    dequantize,
    run_ranks,
)

SMALL = {"hidden": 128, "intermediate": 128, "capacity": 8}
ALONE = BootstrapConfig(1, 0)


def test_the_values_read_back_are_the_packs(device, mode):
    """The widths end in a partial slab and step, and the pack has another order of rows."""
    options = {"w13_order": "up_gate"}
    problem = Problem(device, mode, 1, 3, 2, 160, 96, options=options, biases=True)
    layer = problem.layer()
    read, pack = dequantize(layer.read_weights(slots=[2, 0])), problem.pack
    assert (read.expert_ids, read.w13_order, read.formula) == ((2, 0), "gate_up", Formula())
    assert (read.w13.dtype, read.w13.device.type) == (torch.float32, "cpu")
    rounding = layer.describe()["packing_error"] + 2**-23
    for index, expert in enumerate(read.expert_ids):
        for name, order in ("w13", "up_gate"), ("w2", None):
            given = expert_matrix(pack, name, expert, order).cpu()
            bias = getattr(pack, f"{name}_bias")[expert].float().cpu()
            if order:
                given, bias = (torch.cat(x.chunk(2)[::-1]) for x in (given, bias))
            assert (getattr(read, name)[index] - given).norm() <= rounding * given.norm()
            assert torch.equal(getattr(read, f"{name}_bias")[index], bias)


@pytest.mark.parametrize("options", [{}, {"activation": "relu2"}], ids=["gated", "relu2"])
def test_the_weights_read_back_restore_the_bits(device, mode, options):
    """Codes short of the largest, and scales with a mantissa, would not survive a quantiser."""
    problem, other = (
        Problem(device, mode, 1, 2, 2, 160, 96, 16, seed, options, True) for seed in range(2)
    )
    if (pack := problem.pack).w2_scale is not None:
        columns = torch.arange(pack.w2.shape[2], device=device) // 4 * 4
        pack = replace(pack, w2=as_bytes(lambda codes: codes[..., columns], pack.w2))
    layer, restored, t = problem.layer(weights=pack), other.layer(), problem.batch(16)
    read = layer.read_weights()
    restored.update_weights(map_tensors(lambda tensor: tensor.to(device), read))
    assert same_bits(restored(t), layer(t))


@pytest.mark.parametrize("mode", ["fp8_block", "fp8_block+bf16"])
@pytest.mark.parametrize("order", ["gate_up", "up_gate", "interleaved"])
def test_fp8_blocks_that_span_gate_and_up_come_back_as_given(mode, order):
    problem = Problem("cpu", mode, 1, 2, 2, 160, 160, options={"w13_order": order})
    pack = replace(problem.pack, w13_scale=problem.pack.w13_scale[:, :3])
    layer, t = problem.layer(weights=pack), problem.batch(8)
    read, expected = layer.read_weights(), layer(t)
    assert read.w13_order == order and torch.equal(read.w13.float(), pack.w13.float())
    layer.update_weights(read)
    assert same_bits(layer(t), expected)


def test_experts_that_are_blocked_in_two_ways_come_back_as_values():
    problem = Problem("cpu", "fp8_block", 1, 2, 2, 160, 160)
    mixed = replace(problem.pack, w13_scale=problem.pack.w13_scale[:, :3], w13_order="interleaved")
    layer = problem.layer()
    layer.update_weights(map_tensors(lambda x: x[1:], mixed), slots=[1])
    read, second = layer.read_weights(), dequantize(mixed).w13[1]
    assert torch.equal(read.w13[0], dequantize(problem.pack).w13[0])
    assert torch.equal(read.w13[1], torch.cat([second[::2], second[1::2]]))


def test_a_state_that_did_not_fit_in_12_bits_loads_as_bf16():
    problem = Problem("cpu", ranks=1, **SMALL)
    plain, t = problem.layer(), problem.batch(8)
    problem.pack.w13[..., ::2] /= 2**30
    with pytest.warns(UserWarning, match="do not fit in 12 bits"):
        layer = problem.layer(weight_format="bf16_12bit")
    plain.load_state_dict(layer.state_dict())
    assert same_bits(plain(t), layer(t))


@pytest.mark.parametrize("mode", ["bf16", "uint4", "mxfp4"])
def test_a_rank_without_experts_takes_its_own_empty_pack(mode):
    problem = Problem("cpu", mode, 3, 2, **SMALL)
    batches = problem.batches()

    def work(bootstrap):
        own = min(bootstrap.rank, 1)
        layer = problem.layer(bootstrap, map_tensors(lambda x: x[own : own + 1], problem.pack))
        read = layer.read_weights()
        assert len(read.w13) == len(read.expert_ids) == (bootstrap.rank < 2)
        layer.update_weights(read)
        if bootstrap.rank < 2:
            with pytest.raises(MoEEpConfigError, match="have 0 experts"):
                layer.update_weights(map_tensors(lambda x: x[:0], problem.pack))
        return layer(batches[bootstrap.rank]), layer

    problem.assert_accurate(batches, [y for y, _ in run_ranks(work, 3, "cpu")])


@each_path
def test_a_destroyed_layer_names_the_method_that_was_called(path):
    layer = PathProblem("cpu", ranks=1, **SMALL, path=path).layer()
    layer.destroy()
    with pytest.raises(MoEEpConfigError, match=r"^state_dict was called on a destroyed"):
        layer.state_dict()
    with pytest.raises(MoEEpConfigError, match=r"^load_state_dict was called on a destroyed"):
        layer.load_state_dict({})


@each_path
@pytest.mark.parametrize("activation", ["relu2", "swiglu_oai"])
def test_the_values_read_back_make_the_same_layer(path, activation):
    options = {"activation": activation}
    problem = PathProblem("cpu", hidden=64, intermediate=288, path=path, options=options)
    batches = problem.batches()

    def work(bootstrap):
        layer, t = problem.layer(bootstrap), batches[bootstrap.rank]
        read, own = layer.read_weights(), problem.shard(bootstrap.rank)
        assert read.expert_ids == tuple(layer.placement[bootstrap.rank].tolist())
        assert torch.equal(read.w13, own.w13.float()) and torch.equal(read.w2, own.w2.float())
        assert same_bits(replace(problem, options={}).layer(bootstrap, read)(t), layer(t))
        for slots in [4], [-1], []:
            with pytest.raises(MoEEpConfigError, match="slots"):
                layer.read_weights(slots=slots)

    run_ranks(work, 2, "cpu")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_path
def test_a_state_restores_the_bits(device, path, kernel_mode):
    saved, other = (
        PathProblem(device, kernel_mode, 1, 2, **SMALL, seed=seed, biases=True, path=path)
        for seed in range(2)
    )
    layer, restored, t = saved.layer(), other.layer(), saved.batch(8)
    state, expected = layer.state_dict(), layer(t)
    assert list(state) == ["layout", "placement", "experts.0", "experts.1"]
    layer.update_weights(other.pack)  # The state is a copy.
    restored.load_state_dict(through_a_file(state))
    assert same_bits(restored(t), expected)
    saved.assert_accurate([t], [expected])
    tensors = safetensors.torch.load(safetensors.torch.save(dict(state)))
    layer.load_state_dict({key: tensor.to(device) for key, tensor in tensors.items()})
    assert same_bits(layer(t), expected)


def test_a_rebalanced_state_loads_on_any_ranks(device):
    options = {"spare_slots": 1}
    saved, other = (Problem(device, **SMALL, seed=seed, options=options) for seed in range(2))
    batches = saved.batches()

    def save(bootstrap):
        layer = saved.layer(bootstrap)
        assert layer.rebalance([9, 9, 9, 9, 1, 1, 1, 1])["moved"] > 0
        return layer.state_dict(), layer

    states, _ = zip(*run_ranks(save, 2, device), strict=True)

    def load_own(bootstrap):
        layer, state = other.layer(bootstrap), states[bootstrap.rank]
        if bootstrap.rank == 0:
            with pytest.raises(MoEEpConfigError, match=r"lack expert .*set_placement"):
                layer.load_state_dict(state)
        layer.set_placement(state["placement"])
        layer.load_state_dict(state)
        with pytest.raises(MoEEpConfigError, match=r"no expert_ids, but .* saved state"):
            layer.update_weights(other.shard(bootstrap.rank))
        with pytest.raises(MoEEpConfigError, match="slots is the mask"):
            layer.read_weights(slots=layer.placement[bootstrap.rank] >= 0)
        return layer(batches[bootstrap.rank]), layer

    saved.assert_accurate(batches, [y for y, _ in run_ranks(load_own, 2, device)])
    alone = other.layer(spare_slots=0)
    alone.load_state_dict(states[0] | states[1])
    saved.assert_accurate(batches, [alone(t) for t in batches])


def test_a_refused_state_changes_nothing():
    problem, other = (Problem("cpu", "fp8_block", 1, 2, **SMALL, seed=seed) for seed in range(2))
    layer, t, state = problem.layer(), problem.batch(8), other.layer().state_dict()
    expected, last = layer(t), state["experts.1"]
    later = bytes(state["layout"].tolist()).replace(b"version 2", b"version 3")
    for bad, message in [
        (other.layer(weight_format="bf16").state_dict(), "bf16 held as bf16"),
        (other.layer(activation="geglu").state_dict(), "geglu"),
        (state | {"layout": torch.tensor(list(later), dtype=torch.uint8)}, "version 3.*version 2"),
        (state | {"layout": "text"}, "layout is not a vector"),
        ({key: state[key] for key in state if key != "layout"}, "layout is missing"),
        ({key: state[key] for key in state if key != "experts.1"}, "lack expert 1"),
        (state | {"experts.1": last[1:]}, "expert 1 is uint8"),
        (state | {"experts.1": last.bfloat16()}, "expert 1 is bfloat16"),
        (state | {"experts.1": last[:1].expand_as(last)}, "contiguous"),
        (state | {"experts.1": None}, "saved expert"),
    ]:
        with pytest.raises(MoEEpConfigError, match=message):
            layer.load_state_dict(bad)
    with pytest.raises(RuntimeError, match=r'Missing key.*"layout"'):
        layer.load_state_dict({})
    assert same_bits(layer(t), expected)


def test_a_model_saves_the_experts_only_if_asked():
    def model_of(problem):
        router = torch.nn.Linear(128, 8, bias=False)
        return torch.nn.ModuleDict({"router": router, "moe": problem.layer()})

    problem, other = (Problem("cpu", **SMALL, seed=seed) for seed in range(2))
    model, restored, t = model_of(problem), model_of(other), problem.batch(8)
    with pytest.warns(UserWarning, match="lacks the experts.*persistent_weights"):
        plain = model.state_dict()
    model.moe.persistent_weights = False
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(plain) == list(model.state_dict()) == ["router.weight"]
    restored.load_state_dict(plain)
    other.assert_accurate([t], [restored.moe(t)])
    model.moe.persistent_weights = True
    with pytest.raises(RuntimeError, match=r'Missing key.*"moe\.layout"'):
        model.load_state_dict(plain)
    restored.load_state_dict(through_a_file(model.state_dict()))
    problem.assert_accurate([t], [restored.moe(t)])


def test_a_layer_without_weights_of_its_own_has_no_state():
    problem = Problem("cpu", **SMALL)
    in_place = replace(problem.backend(), weights_in_place=True)
    for pack, backend in (problem.pack, in_place), (None, "peer"):
        layer = MoEEpLayer(ALONE, problem.fleet(), pack, backend=backend)
        assert layer.state_dict() == {}
        layer.load_state_dict({})
        with pytest.raises(MoEEpConfigError, match=r"weights_in_place|built-in experts"):
            layer.load_state_dict(problem.layer().state_dict())
        with pytest.raises(MoEEpConfigError, match=r"weights_in_place|built-in experts"):
            layer.read_weights()


@each_path
def test_a_layer_stays_on_its_device_or_raises(device, path):
    problem = PathProblem(device, **SMALL, path=path)
    model, t = torch.nn.Sequential(problem.layer()), problem.batch(8)
    model.to(device).to(torch.bfloat16).float().share_memory()
    for target in {"meta", "cpu"} - {device}:
        with pytest.raises(MoEEpConfigError, match=f"is on {device}.*cannot move to {target}"):
            model.to(target)
    problem.assert_accurate([t], [model(t)])
    model[0].destroy()
    model.to("meta")


PACKED = {
    "bf16": "f12b32bb30dd4f39",
    "fp8_block": "a92fe9d8b8b3a0cf",
    "fp8_block_e5m2": "1357d5273635da3c",
    "mxfp4": "3a138d9a71294459",
    "mxfp4+fp8": "7237ed000aafad27",
    "nvfp4": "2392bd1960cc3003",
    "int4": "f258bda2db2c7f97",
    "int4_128": "c57a13aaa52fe9a2",
    "int4_128+fp8": "deb309d6a9fd4783",
    "fp8_tensor+bf16": "96a22e24de5deff2",
    "fp8_channel": "98d00310a0a0d9eb",
    "fp8_channel+bf16": "2ca5b3a17d3d5b44",
    "int8": "8e8d86e2d42b8273",
    "uint4": "7e3405777882395f",
    "uint4_64": "6fd81c6518792e70",
}


@pytest.mark.parametrize(("mode", "digest"), PACKED.items())
def test_saved_bytes_change_only_with_their_version(mode, digest):
    """If this fails, raise `kPackedVersion`, so that earlier states are refused."""
    problem = Problem("cpu", mode, 1, 1, 1, 160, 96, biases=True)

    def counting(like):
        return (torch.arange(like.numel()) * 7919 % 251 - 125).view_as(like).to(like) / 64

    problem.source = map_tensors(counting, problem.source)
    problem.requantize()
    state = problem.layer().state_dict()
    saved = bytes(state["layout"].tolist()) + bytes(state["experts.0"].tolist())
    assert hashlib.sha256(saved).hexdigest()[:16] == digest
