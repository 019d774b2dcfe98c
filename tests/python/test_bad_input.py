"""Bad input names its field and value, sends nothing, and leaves the next call working."""

from dataclasses import replace

import pytest
import torch

from layer_problem import Problem
from moe_ep import (
    AutoMegaMoeConfig,
    BootstrapConfig,
    FleetParams,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpMegaLayer,
    run_ranks,
)

ALONE = BootstrapConfig(world_size=1, rank=0)

BAD_TENSORS = [
    ("hidden_states", lambda x: x.float(), "float32.*bfloat16"),
    ("hidden_states", lambda x: x.half()[:, :-1], "token_hidden_size is"),
    ("hidden_states", lambda x: x[:, :128], r"\[16, 128\].*256"),
    ("hidden_states", lambda x: x[None], r"\[1, 16, 256\]"),
    ("hidden_states", lambda x: x[0, 0], r"shape \[\]"),
    ("hidden_states", lambda x: x.view(1, 1, 1, 1, 1, 16, 256), "7 dimensions"),
    ("hidden_states", lambda x: x.cpu().to_sparse(), "strided"),
    ("hidden_states", lambda x: x.tolist(), "list"),
    ("hidden_states", lambda x: None, "None"),
    ("topk_ids", lambda ids: ids.float(), "float32.*int32 or int64"),
    ("topk_ids", lambda ids: ids.short(), "int16"),
    ("topk_ids", lambda ids: ids.view(torch.uint32), "dtype"),
    ("topk_ids", lambda ids: ids[:15], "15 rows.*16"),
    ("topk_ids", lambda ids: ids[:, :1], r"\[16, 1\].*top_k is 2"),
    ("topk_ids", lambda ids: None, "None"),
    ("topk_weights", lambda w: w.double(), "float64"),
    ("topk_weights", lambda w: w[:0], "0 rows.*16"),
    ("topk_weights", lambda w: w.flatten(), r"\[32\]"),
    ("topk_weights", lambda w: w.to("meta"), "meta"),
    ("topk_weights", lambda w: 0.5, "float"),
    *(
        (name, lambda _: torch.ones(4), "is given, but")
        for name in ("scales", "fc1_alpha", "fc2_alpha", "fc1_norm_const")
    ),
    ("recv_count", lambda _: torch.ones(4), "not available"),
    ("num_tokens_per_expert", lambda _: torch.ones(4), "not available"),
]


@pytest.mark.parametrize(("field", "spoil", "message"), BAD_TENSORS)
def test_bad_tensor_on_one_rank(device, field, spoil, message):
    problem = Problem(device)
    batches = problem.batches()
    bad = replace(batches[1], **{field: spoil(getattr(batches[1], field))})

    def work(bootstrap):
        layer = problem.layer(bootstrap)
        if bootstrap.rank == 1:
            with pytest.raises(MoEEpConfigError, match=f"{field} .*{message}"):
                layer(bad)
        y = layer(batches[bootstrap.rank])
        layer.check()
        return y

    problem.assert_accurate(batches, run_ranks(work, 2, device))


def test_too_many_tokens(device, weight_format):
    problem = Problem(device, weight_format)
    batches, too_many = problem.batches(), problem.batch(17)

    def work(bootstrap):
        layer = problem.layer(bootstrap)
        with pytest.raises(MoEEpConfigError, match="17 tokens, but max_tokens_per_rank is 16"):
            layer(too_many)
        return layer(batches[bootstrap.rank])

    problem.assert_accurate(batches, run_ranks(work, 2, device))


@pytest.mark.gpu
@pytest.mark.parametrize("field", ["hidden_states", "topk_ids", "topk_weights"])
def test_tensor_on_the_wrong_device(field):
    on_gpu, on_cpu = Problem("cuda"), Problem("cpu")
    for problem, other in [(on_gpu, "cpu"), (on_cpu, "cuda")]:
        layer, t = problem.layer(), problem.batch(16)
        with pytest.raises(MoEEpConfigError, match=f"{field} is on {other}"):
            layer(replace(t, **{field: getattr(t, field).to(other)}))
        problem.assert_accurate([t], [layer(t)])


@pytest.mark.gpu
def test_missing_gpu():
    with pytest.raises(MoEEpConfigError, match="device is 99"):
        Problem("cuda").layer(BootstrapConfig(1, 0, device=99))


def test_bad_arguments_of_forward(device):
    problem = Problem(device)
    layer, t = problem.layer(), problem.batch(16)
    with pytest.raises(TypeError, match="Tensor; pass a MoEEpTensors"):
        layer(t.hidden_states)
    with pytest.raises(TypeError, match=r"3 values; .*layer\(MoEEpTensors\(hidden_states, "):
        layer(t.hidden_states, t.topk_ids, t.topk_weights)
    with pytest.raises(MoEEpConfigError, match=r"return_workspace_view.*supports_output_view"):
        layer(t, return_workspace_view=True)
    problem.assert_accurate([t], [layer(t)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 33}, "top_k is 33.*32"),
        ({"top_k": 2.5}, "top_k is 2.5"),
        ({"top_k": "2"}, "top_k is '2'"),
        ({"top_k": 2**64}, f"top_k is {2**64}"),
        ({"intermediate_size": 100}, "w13 has shape.*intermediate_size 100"),
        ({"intermediate_size": 32800}, "intermediate_size is 32800.*32768"),
        ({"intermediate_size": 64}, "w13 has shape.*intermediate_size 64"),
        ({"weight_format": "fp4"}, "format.*fp4.*bf16.*fp8_block.*nvfp4"),
        ({"weight_format": torch.bfloat16}, "weight_format is torch.bfloat16"),
        ({"activation_format": "fp4"}, "activation_format.*fp4.*bf16.*fp8"),
        ({"activation": "silu"}, "activation.*silu.*swiglu.*swiglu_oai.*relu2.*situ.*geglu"),
        ({"activation": 1}, "activation is 1"),
        ({"apply_weight_on_input": "no"}, "apply_weight_on_input is 'no'"),
        ({"spare_slots": -1}, "spare_slots is -1"),
        ({"w13_order": "gate"}, "w13_order.*gate_up.*up_gate.*interleaved"),
        ({"clamp": -1.0}, "clamp is -1"),
        ({"clamp": float("nan")}, "clamp is nan"),
        ({"max_sms": 0}, "max_sms is 0"),
        ({"timeout_s": 0}, "timeout_s is 0"),
        ({"timeout_s": None}, "timeout_s is None"),
        ({"timeout_s": float("inf")}, "timeout_s is inf"),
    ],
)
def test_bad_kernel_config(options, message):
    with pytest.raises(MoEEpConfigError, match=message):
        Problem("cpu").layer(**options)


@pytest.mark.parametrize(
    ("world_size", "fleet", "message"),
    [
        (3, (8, 16, 256), "num_experts is 8.*world_size 3"),
        (257, (257, 16, 256), "world_size is 257.*256"),
        (1, (4097, 16, 256), "num_experts is 4097.*4096"),
        (1, (8, 131073, 256), "max_tokens_per_rank is 131073.*131072"),
        (1, (8, 16, 250), "w13 has shape.*token_hidden_size 250"),
        (1, (8, 16, 32800), "token_hidden_size is 32800.*32768"),
        (2, (8, 16, 256), r"w13 has shape \[8, 256, 256\].*\[4, 256, 256\]"),
    ],
)
def test_bad_sizes(world_size, fleet, message):
    problem, bootstrap = Problem("cpu"), BootstrapConfig(world_size, 0)
    with pytest.raises(MoEEpConfigError, match=message):
        MoEEpMegaLayer(bootstrap, FleetParams(*fleet), problem.pack, problem.backend())


def test_workspace_past_free_memory(device):
    problem = Problem(device, ranks=8, hidden=32768, intermediate=32, top_k=32, capacity=131072)
    with pytest.raises(MoEEpConfigError, match=r"workspace.*\d.*max_tokens_per_rank"):
        run_ranks(problem.layer, 8, device)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda b: "mpi", KeyError, "mpi.*MegaConfig"),
        (lambda b: None, TypeError, "NoneType.*MegaConfig"),
        (lambda b: b.megakernel, TypeError, "MegaConfig"),
        (lambda b: replace(b, megakernel=None), TypeError, "megakernel.*AutoMegaMoeConfig"),
        (lambda b: replace(b, megakernel=AutoMegaMoeConfig(128, 2, "x")), KeyError, "'x'.*auto"),
        (lambda b: replace(b, quantize_input=False), MoEEpConfigError, "quantize_input is False"),
        (lambda b: replace(b, preprocess_weights=False), MoEEpConfigError, "preprocess_weights"),
        (lambda b: replace(b, transformed_weights=()), MoEEpConfigError, "transformed_weights"),
    ],
)
def test_bad_backend(spoil, error, message):
    problem = Problem("cpu")
    with pytest.raises(error, match=message):
        MoEEpLayer(ALONE, problem.fleet(), problem.pack, backend=spoil(problem.backend()))


def test_fleet_knobs_only_warn():
    problem = Problem("cpu")
    with pytest.warns(UserWarning, match="fleet_knobs"):
        layer = MoEEpLayer(ALONE, problem.fleet(), problem.pack, [object()], problem.backend())
    assert isinstance(layer, MoEEpMegaLayer)
