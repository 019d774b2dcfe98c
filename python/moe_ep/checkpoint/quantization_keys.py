"""The keys that quantisers write into a checkpoint's config, and what may lie under each.

A key is here only if it leaves an expert's matrices to be read from their tensors alone: it
records how they were made, repeats what the tensors show, or concerns activations or attention.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Each:
    """An object whose keys are the names of modules or groups."""

    value: Schema


class Notes:
    """A writer's record of its run, with any keys."""


# None takes any plain value, a set takes the words in it, and a dict takes those keys. Each
# also takes a list of what it takes.
Schema: TypeAlias = "frozenset[str] | dict[str, Schema] | Each | Notes | None"


def _keys(names: str, **nested: Schema) -> dict[str, Schema]:
    return dict.fromkeys(names.split()) | nested


def _words(names: str) -> frozenset[str]:
    return frozenset(names.split())


_METHODS = _words("""
    auto-round auto_round intel/auto-round awq bitsandbytes compressed-tensors compressed_tensors
    fbgemm_fp8 fp8 gptq modelopt modelopt_fp4 modelopt_fp8 modelopt_mixed modelopt_mxfp8 mxfp4
    mxfp8 nvfp4 quark w4afp8
""")
_FORMATS = _words("""
    dense float-quantized int-quantized mixed-precision mxfp4-pack-quantized mxfp8-quantized
    naive-quantized nvfp4-pack-quantized pack-quantized gptq gptq_v2 gemm gemv e4m3 e5m2
    float8_e4m3fn float8_e5m2
""")
_ALGORITHMS = _words("""
    none fp8 fp8_block_scales fp8_pb_wo fp8_per_channel_per_token mixed_precision mxfp4 mxfp8 nvfp4
    nvfp4_awq w4a16_awq w4a16_mxfp4 w4a16_nvfp4 w4a8_awq w4a8_mxfp4_fp8 w4a8_mxfp4_mxfp8
    w4a8_nvfp4_fp8 w8a16 w8a8_sq_per_channel
""")

# DeepSeek, Qwen, Kimi, MiniMax, gpt-oss and others, as transformers and the engines read them.
_PUBLISHERS = _keys(
    """
    activation_scale_ub activation_scheme dequantize expert_dtype fmt fp8_channelwise_layers
    ignored_layers linear_activation_scheme modules_to_convert modules_to_not_convert
    moe_activation_scheme scale_fmt store_dtype weight_block_size weight_per_tensor act_per_tensor
    engram_embed_block_size engram_embed_quant engram_embed_scale_dtype moe_group_size
    mxfp4_block_size
    """,
    routed_experts_quant_method=_METHODS,
    quant_method=_METHODS,
    packed_modules_mapping=Each(None),
)

_ARGUMENTS = _keys(
    """
    actorder block_structure dynamic group_size num_bits observer scale_dtype strategy symmetric
    zp_dtype
    """,
    type=_words("int float"),
    observer_kwargs=Notes(),
)
_TRANSFORM = _keys(
    "head_dim precision randomize requires_grad type",
    apply=_keys("ignore inverse location targets"),
)
_COMPRESSED_TENSORS = _keys(
    """
    global_compression_ratio ignore quantization_status run_compressed use_optimized_inference
    version
    """,
    format=_FORMATS,
    config_groups=Each(
        _keys(
            "has_zero_point pre_quant_scale targets",
            format=_FORMATS,
            weights=_ARGUMENTS,
            input_activations=_ARGUMENTS,
            output_activations=_ARGUMENTS,
        )
    ),
    kv_cache_scheme=Notes(),
    sparsity_config=_keys(
        "global_sparsity ignore registry_requires_subclass sparsity_structure targets",
        format=_words("dense"),
    ),
    transform_config={"config_groups": Each(_TRANSFORM)},
)

_RECIPE = _keys("awq_block_size group_size has_zero_point pre_quant_scale", quant_algo=_ALGORITHMS)
_RECIPES = _RECIPE | _keys(
    """
    exclude_modules kv_cache_deployment_supported kv_cache_quant_algo kv_cache_schema_version
    """,
    kv_cache_quantized_layers=Notes(),
    moe_quant_algo=_ALGORITHMS,
    moe_quant_format=_FORMATS,
    quantized_layers=Each(_RECIPE),
)
_MODELOPT = _RECIPES | _keys("", producer=Notes(), quantization=_RECIPES)

_GPTQ_MODULE = _keys("act_group_aware bits damp_percent desc_act group_size mse static_groups sym")
_GPTQ = _GPTQ_MODULE | _keys(
    """
    backend batch_size block_name_to_quantize cache_block_outputs damp_auto_increment dataset
    disable_exllama hyb_act lm_head max_input_length model_file_base_name model_name_or_path
    model_seqlen module_name_preceding_first_block modules_in_block_to_quantize pack_dtype pack_impl
    pad_token_id tokenizer true_sequential use_cuda_fp16 use_exllama zero_point
    do_fuse fuse_max_seq_len
    """,
    checkpoint_format=_FORMATS,
    dynamic=Each(_GPTQ_MODULE),
    exllama_config=_keys("version"),
    is_marlin_format=_words("false"),
    meta=Notes(),
    modules_to_fuse=Notes(),
    method=_METHODS,
)

_AUTO_ROUND_MODULE = _keys("""
    act_bits act_data_type act_dynamic act_group_size act_sym bits data_type group_size scale_dtype
    sym
""")
_AUTO_ROUND = _AUTO_ROUND_MODULE | _keys(
    """
    amp autoround_version enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr model_free nsamples provider
    quant_block_list seqlen static_attention_dtype static_attention_granularity static_kv_dtype
    static_kv_granularity to_quant_block_names
    """,
    attention_input_activations=Notes(),
    extra_config=Each(_AUTO_ROUND_MODULE),
    regex_config=Each(_AUTO_ROUND_MODULE),
    packing_format=_words("""
        auto_round auto_round:auto_awq auto_round:auto_gptq auto_round:fp8 auto_round:fp8_static
        auto_round:gptq auto_round:gptqmodel auto_round:llm_compressor
    """),
)

_QUARK_TENSOR = _keys("""
    block_size ch_axis dtype enable_buffer_reuse group_size is_dynamic is_scale_quant
    max_input_numel mx_element_dtype observer_cls qscheme round_method scale_calculation_mode
    scale_format scale_type symmetric zero_point_type
""")
_QUARK_LAYER = _keys("target_device") | dict.fromkeys(
    ("bias", "input_tensors", "output_tensors", "weight"), _QUARK_TENSOR
)
_QUARK = _keys(
    "exclude kv_cache_post_rope quant_mode",
    algo_config=Notes(),
    export=_keys("kv_cache_group min_kv_scale pack_method weight_format weight_merge_groups"),
    global_quant_config=_QUARK_LAYER,
    kv_cache_quant_config=Notes(),
    layer_quant_config=Each(_QUARK_LAYER),
    layer_type_quant_config=Each(_QUARK_LAYER),
    softmax_quant_spec=Notes(),
)

# It leaves stacked experts as they are.
_BITSANDBYTES = _keys("""
    _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type
    bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
    llm_int8_skip_modules llm_int8_threshold load_in_4bit load_in_8bit
""")

# Writers borrow each other's keys, so any of them is known under any method.
KNOWN = _PUBLISHERS | _COMPRESSED_TENSORS | _MODELOPT | _GPTQ | _AUTO_ROUND | _QUARK | _BITSANDBYTES
