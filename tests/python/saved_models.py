"""Small checkpoints: ones that transformers saves, and ones written tensor by tensor."""

import json

import torch
from safetensors.torch import save_file

EXPERTS, HIDDEN, WIDTH = 8, 160, 96
MOE_LAYER = 1

_COMMON = {
    "vocab_size": 256,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,  # Gates reach the curved part of SiLU.
}
_FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "intermediate_size": 64},
    "qwen2_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": 64,
    },
    "qwen3_next": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": WIDTH,
        "layer_types": ["full_attention"] * 2,
    },
    "mixtral": {"num_local_experts": EXPERTS, "intermediate_size": WIDTH},
    "granitemoe": {"num_local_experts": EXPERTS, "intermediate_size": WIDTH},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "intermediate_size": 64,
        "first_k_dense_replace": MOE_LAYER,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
    "glm4_moe": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "intermediate_size": 64,
    },
    "llama4_text": {
        "num_local_experts": EXPERTS,
        "intermediate_size": WIDTH,
        "intermediate_size_mlp": 64,
    },
    "longcat_flash": {
        "num_layers": 1,
        "n_routed_experts": EXPERTS,
        "zero_expert_num": 3,
        "moe_topk": 2,
        "expert_ffn_hidden_size": WIDTH,
        "ffn_hidden_size": 64,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "head_dim": 32,
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "moe_shared_expert_intermediate_size": 64,
    },
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": WIDTH},
}


def make_model(family, dtype=torch.bfloat16, settings=None, **options):
    """A randomly initialised model of a real architecture."""
    from transformers import AutoConfig, AutoModelForCausalLM  # Slow, and few tests need it.

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | (settings or {}))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # They start as zeros.
            parameter.data.normal_()
    return model


def save_model(family, folder, dtype=torch.bfloat16, settings=None, **options):
    """Such a model, saved by transformers."""
    model = make_model(family, dtype, settings)
    model.save_pretrained(folder, **options)
    return model


def expert_tensors(fp8=False):
    """Layer 0's experts, named as in DeepSeek-V3. Their last scale blocks are partial."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "gate_proj": (WIDTH, HIDDEN),
        "up_proj": (WIDTH, HIDDEN),
        "down_proj": (HIDDEN, WIDTH),
    }
    tensors = {}
    for expert in range(EXPERTS):
        for matrix, shape in shapes.items():
            name = f"model.layers.0.mlp.experts.{expert}.{matrix}.weight"
            values = torch.randn(shape, generator=generator)
            if fp8:
                blocks = [-(-size // 128) for size in shape]
                tensors[name] = (values * 64).to(torch.float8_e4m3fn)
                tensors[name + "_scale_inv"] = (torch.rand(blocks, generator=generator) + 1) / 1024
            else:
                tensors[name] = (values / 12).bfloat16()
    return tensors


def write_checkpoint(folder, tensors, shards=1, **settings):
    """Deals the tensors, in order, into `part-N.safetensors` files with an index."""
    folder.mkdir(exist_ok=True)
    config = {
        "hidden_size": HIDDEN,
        "moe_intermediate_size": WIDTH,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        **settings,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {
        name: f"part-{i * shards // len(tensors)}.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    index = json.dumps({"weight_map": files}, indent=1)
    (folder / "model.safetensors.index.json").write_text(index)
    return folder
