"""After `distribute_experts`, a model computes as before, takes new weights, and loses none."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file, save_model

from manual import ROOT, run_two_ranks_on_the_cpu
from moe_ep import MoEEpConfigError, MoEEpTransportError, run_ranks
from moe_ep.integrations.transformers import distribute, distribute_experts
from saved_models import EXPERTS, HIDDEN, WIDTH
from served_models import TIMEOUT, assert_as_stock, experts_of, load, prompts, retrained, routed

OPTIONS = {"max_tokens_per_rank": 64, "batch_invariant": True, **TIMEOUT}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def on_two_ranks(stock, device, work):
    """The results of `work(model, bootstrap)`, each rank with its own copy of the model."""
    models = [copy.deepcopy(stock) for _ in range(2)]
    return run_ranks(torch.no_grad()(lambda b: work(models[b.rank], b)), 2, device)


def alone(stock, state=None, **options):
    model = copy.deepcopy(stock)
    model.load_state_dict(state or stock.state_dict())
    distribute_experts(model, **OPTIONS | {"max_tokens_per_rank": 16} | options)
    return model


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llama4_text", "longcat_flash"]
)
def test_two_ranks(device, family):
    stock, batches = load(family, device), prompts(device)

    def work(model, bootstrap):
        layers = distribute_experts(model, bootstrap, **OPTIONS)
        logits = model(batches[bootstrap.rank]).logits
        for layer in layers:
            layer.check()
        return logits, experts_of(model)[0].down_proj.local.untyped_storage().nbytes()

    whole = alone(stock)
    expected = [whole(prompt).logits for prompt in batches]
    results = on_two_ranks(stock, device, work)
    assert_as_stock(results[0][0], stock, batches[0])
    for (logits, held), wanted in zip(results, expected, strict=True):
        assert torch.equal(logits, wanted)
        assert held == experts_of(stock)[0].down_proj.nbytes / 2


def copy_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name])


def load_in_inference_mode(model, state):
    with torch.inference_mode():
        copy_data(model, state)


def assign_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data = state[name].clone()


def assign_and_then_write(model, state):
    vector = torch.zeros(sum(x.numel() for x in model.parameters())).to(model.device, model.dtype)
    torch.nn.utils.vector_to_parameters(vector, model.parameters())
    vector.copy_(torch.cat([state[name].flatten() for name, _ in model.named_parameters()]))


def cast_through_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.float()
        parameter.copy_(state[name])
        assert getattr(parameter, "local", parameter).dtype == parameter.dtype == torch.float32
        parameter.data = parameter.data.bfloat16()


def load_into_shared_memory(model, state):
    for module in experts_of(model):
        assert module.share_memory().down_proj.is_shared()
    copy_data(model, state)


LOADS = [
    lambda model, state: model.load_state_dict(state),
    lambda model, state: model.load_state_dict(copy.deepcopy(state), assign=True),
    copy_data,
    load_in_inference_mode,
    assign_data,
    assign_and_then_write,
    cast_through_data,
    load_into_shared_memory,
    torch.inference_mode()(assign_data),
]


@pytest.mark.parametrize("options", [{}, {"weight_format": "fp8_block"}], ids=["shared", "owned"])
def test_whole_weights_load_into_a_distributed_model(device, options):
    stock, prompt = load("gpt_oss", device), prompts(device)[0]
    states = [retrained(stock), stock.state_dict()]
    expected = [alone(stock, state, **options)(prompt).logits for state in states]
    assert not torch.equal(*expected)

    def work(model, bootstrap):
        layers = distribute_experts(model, bootstrap, **OPTIONS, **options)
        if options:  # Each rank then loads other experts than its first share.
            assert layers[0].rebalance([9] * (EXPERTS // 2) + [1] * (EXPERTS // 2))["moved"] > 0
        found = []
        for turn, write in enumerate(LOADS[:2] if options else LOADS):
            write(model, states[turn % 2])
            found.append(model(prompt).logits)
        return found

    for found in on_two_ranks(stock, device, work):
        for turn, logits in enumerate(found):
            assert torch.equal(logits, expected[turn % 2])


def test_ranks_with_different_models_are_refused_unless_they_will_load_one(device):
    stock, prompt = load("gpt_oss", device), prompts(device)[1]
    expected = alone(stock)(prompt).logits

    def work(model, bootstrap):
        experts_of(model)[1].down_proj[-1] *= 1 + bootstrap.rank
        with pytest.raises(MoEEpConfigError, match=r"1.mlp.experts.down_proj differs between"):
            distribute_experts(model, bootstrap, **OPTIONS)
        distribute_experts(model, bootstrap, compare_weights=False, **OPTIONS)
        model.load_state_dict(stock.state_dict())
        return model(prompt).logits

    assert all(torch.equal(logits, expected) for logits in on_two_ranks(stock, device, work))


def test_a_rank_whose_experts_are_not_loaded_tells_the_others():
    def work(model, bootstrap):
        with pytest.raises((MoEEpConfigError, MoEEpTransportError), match="on the meta device"):
            distribute_experts(model.to("meta" if bootstrap.rank else "cpu"), bootstrap, **OPTIONS)

    on_two_ranks(load("mixtral"), "cpu", work)


def test_a_distributed_model_is_moved_and_cast(device):
    stock, prompt = load("mixtral", device), prompts(device)[0]
    expected = alone(stock)(prompt).logits

    def work(model, bootstrap):
        distribute_experts(model, bootstrap, **OPTIONS)
        for module in experts_of(model):
            module.cpu().float()
            assert module.down_proj.local.dtype == torch.float32
            assert module.down_proj.local.is_cpu
        with pytest.raises(MoEEpConfigError, match="has changed since distribute_experts"):
            model(prompt)
        for module in experts_of(model):
            module.to(device, torch.bfloat16)
        return model(prompt).logits

    assert all(torch.equal(logits, expected) for logits in on_two_ranks(stock, device, work))


@pytest.mark.parametrize("options", [{}, {"weight_format": "fp8_block"}], ids=["shared", "owned"])
def test_a_distributed_models_activation_stays_or_is_refused(options):
    def work(model, bootstrap):
        distribute_experts(model, bootstrap, **OPTIONS, **options)
        module = experts_of(model)[0]
        expected = module(*inputs)
        module._apply_gate = lambda x: module.act_fn(x[..., WIDTH:]) * x[..., :WIDTH]
        with pytest.raises(MoEEpConfigError, match=r"has changed since .*gate_up.*up_gate"):
            module(*inputs)
        module._apply_gate = lambda x: module.act_fn(x[..., :WIDTH]) * x[..., WIDTH:]
        assert torch.equal(module(*inputs), expected)

    inputs = routed()
    on_two_ranks(load("mixtral"), "cpu", work)


@pytest.mark.parametrize("cause", ["too many tokens", "a cast"])
def test_ranks_go_on_after_one_has_refused_a_pass(cause):
    stock, (long, short) = load("mixtral"), prompts("cpu")
    expected = alone(stock)(short).logits

    def work(model, bootstrap):
        layers = distribute_experts(model, bootstrap, **OPTIONS | {"max_tokens_per_rank": 16})
        if bootstrap.rank == 0:
            experts_of(model)[0].to(torch.float32 if cause == "a cast" else torch.bfloat16)
            with pytest.raises(MoEEpConfigError, match=r"max_tokens_per_rank|has changed"):
                model(short if cause == "a cast" else long)
            experts_of(model)[0].bfloat16()
        with pytest.raises(MoEEpTransportError, match="refused"):
            model(short)
        for layer in layers:
            layer.resynchronize()
        return model(short).logits

    assert all(torch.equal(logits, expected) for logits in on_two_ranks(stock, "cpu", work))


def test_shares_compile():
    stock, prompt = load("qwen3_moe", settings={"num_hidden_layers": 1}), prompts("cpu")[1]
    x = torch.randn(1, 5, HIDDEN).bfloat16()

    def build(model, bootstrap):
        distribute_experts(model, bootstrap, **OPTIONS)
        return model.model.layers[0].mlp

    mine, other = on_two_ranks(stock, "cpu", build)
    torch.compiler.reset()
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(torch.no_grad()(other), x)
        assert torch.equal(
            torch.compile(mine, fullgraph=True, backend="aot_eager")(x), expected.result()
        )

    model = alone(stock, weight_format="mxfp4")
    facts = experts_of(model)[0]._moe_ep.layer.describe()
    assert facts["weight_format"] == "mxfp4"
    assert facts["packed_weight_bytes"] < EXPERTS * 3 * HIDDEN * WIDTH * 2
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(prompt).logits, model(prompt).logits)


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.mark.parametrize("options", [{}, {"weight_format": "int4"}], ids=["shared", "owned"])
def test_no_way_of_saving_touches_a_file(tmp_path, monkeypatch, options):
    from accelerate import Accelerator
    from accelerate.utils import set_module_tensor_to_device
    from transformers import PreTrainedModel
    from transformers.utils import hub

    monkeypatch.setattr(hub, "hf_api", lambda: pytest.fail("the hub was called"))
    stock, prompt = load("qwen3_moe"), prompts("cpu")[1]
    stock.save_pretrained(tmp_path)
    before, file = files_in(tmp_path), tmp_path / "model.safetensors"

    def build(model, bootstrap):
        distribute_experts(model, bootstrap, **OPTIONS, **options)
        return model

    model, accelerator = on_two_ranks(stock, "cpu", build)[1], Accelerator(cpu=True)
    experts, parameters = experts_of(model)[0], dict(model.named_parameters())
    whole = torch.zeros(experts.down_proj.shape)
    for use in (
        lambda: model.save_pretrained(tmp_path),
        lambda: model.save_pretrained(tmp_path / "new", state_dict=parameters),
        lambda: model.model.save_pretrained(tmp_path),
        lambda: PreTrainedModel.save_pretrained(model, tmp_path),
        lambda: model.push_to_hub("name"),
        lambda: accelerator.save_model(model, tmp_path),
        lambda: accelerator.get_state_dict(model),
        lambda: save_model(model, file),
        lambda: torch.save(model.state_dict(), file),
        lambda: torch.save(experts.state_dict(), file),
        lambda: torch.save(model, file),
        lambda: torch.save({"step": 1, "models": [model]}, f=file),
        lambda: pickle.dumps(model),
        lambda: torch.save(parameters, file),
        lambda: copy.deepcopy(model),
        lambda: copy.deepcopy(experts.down_proj),
        lambda: experts.down_proj.clone(),
        lambda: experts.down_proj.data[0].zero_(),
        lambda: torch.empty(experts.down_proj.shape).copy_(experts.down_proj),
        lambda: torch.from_dlpack(experts.down_proj),
        lambda: model.set_experts_implementation("eager"),
        lambda: set_module_tensor_to_device(experts, "down_proj", "cpu", whole),
    ):
        with pytest.raises(MoEEpConfigError, match="needs all the experts"):
            use()
        assert files_in(tmp_path) == before
    alias = torch.zeros(1)
    alias.data = experts.down_proj.data
    for use in (
        lambda: save_file(parameters, file),
        experts.down_proj.data_ptr,
        experts.down_proj.untyped_storage().share_memory_,
        experts.down_proj.untyped_storage().clone,
        alias.sum,
    ):
        with pytest.raises(RuntimeError, match="needs all the experts"):
            use()
    assert files_in(tmp_path) == before
    half = {"down_proj": torch.zeros(EXPERTS // 2, HIDDEN, WIDTH)}
    with pytest.raises(MoEEpConfigError, match=r"lacks gate_up_proj|pass all the experts"):
        experts.load_state_dict(half, strict=False)
    with pytest.raises(MoEEpConfigError, match=r"use load_state_dict|pass all the experts"):
        experts.down_proj.data.copy_(half["down_proj"])
    for value in half["down_proj"], torch.empty(0), *([whole] if options else []):
        with pytest.raises(MoEEpConfigError, match=r"use load_state_dict|pass all the experts"):
            experts.down_proj.data = value
    model.config._experts_implementation = "eager"  # As another model with this config might.
    with pytest.raises(MoEEpConfigError, match="needs all the experts"):
        model(prompt)


def test_one_rank_saves_all_its_experts(tmp_path):
    stock, prompt = load("gpt_oss"), prompts("cpu")[1]
    model = alone(stock)
    model.save_pretrained(tmp_path)
    saved = type(stock).from_pretrained(tmp_path, experts_implementation="moe_ep")
    for name, tensor in saved.state_dict().items():
        assert torch.equal(tensor, stock.state_dict()[name])
    assert_as_stock(saved(prompt).logits, stock, prompt)
    assert torch.equal(copy.deepcopy(model)(prompt).logits, model(prompt).logits)


@pytest.mark.parametrize("options", [{}, {"weight_format": "mxfp4"}], ids=["shared", "owned"])
def test_a_failure_halfway_reaches_every_rank_and_loses_nothing(device, monkeypatch, options):
    stock, prompt, plan = load("mixtral", device), prompts(device)[1], distribute._plan

    def run_out_of_memory(module, *arguments):
        if vars(module).pop("fails", False):
            raise torch.OutOfMemoryError("no room for the second layer")
        return plan(module, *arguments)

    def work(model, bootstrap):
        experts_of(model)[1].fails = bootstrap.rank == 1
        with pytest.raises(Exception, match="no room for the second layer"):
            distribute_experts(model, bootstrap, **OPTIONS, **options)
        assert model.config._experts_implementation == "eager"
        for name, tensor in stock.state_dict().items():
            assert torch.equal(model.state_dict()[name], tensor)
        distribute_experts(model, bootstrap, **OPTIONS, **options)
        return model(prompt).logits

    monkeypatch.setattr(distribute, "_plan", run_out_of_memory)
    expected = alone(stock, **options)(prompt).logits
    assert all(torch.equal(logits, expected) for logits in on_two_ranks(stock, device, work))


def test_generate_raises_if_a_peer_misses_the_last_token(device):
    stock, prompt = load("mixtral", device, settings={"num_hidden_layers": 1}), prompts(device)[1]

    def build(model, bootstrap):
        distribute_experts(model, bootstrap, **OPTIONS | {"timeout_s": 0.5})
        return model

    models = on_two_ranks(stock, device, build)
    with pytest.raises(MoEEpTransportError, match="rank 1"):
        models[0].generate(prompt, max_new_tokens=1, do_sample=False)


def test_transformers_own_parallel_plans(tmp_path):
    load("qwen3_moe", settings={"moe_intermediate_size": 64}).save_pretrained(tmp_path)
    run_two_ranks_on_the_cpu(ROOT / "tests/python/parallel_plans_rank.py", tmp_path)
