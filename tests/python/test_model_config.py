"""load_model_config on configs that transformers writes, and on the keys of other models."""

import pytest

from moe_ep import FleetParams, MoEEpConfigError, MoEModelConfig, load_model_config
from saved_models import write_checkpoint


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("deepseek_v3", (7168, 2048, 256, 8, "swiglu", None, False)),
        ("deepseek_v4", (4096, 2048, 256, 6, "swiglu", 10, False)),
        ("gpt_oss", (2880, 2880, 128, 4, "swiglu_oai", 7, False)),
        ("llama4", (5120, 8192, 16, 1, "swiglu", None, True)),
        ("mixtral", (4096, 14336, 8, 2, "swiglu", None, False)),
        ("nemotron_h", (4096, 7688, 8, 2, "relu2", None, False)),
    ],
)
def test_default_configs_of_transformers(tmp_path, family, expected):
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert load_model_config(tmp_path) == MoEModelConfig(*expected)


def test_latent_experts_with_situ(tmp_path):
    text_config = {
        "hidden_size": 7168,
        "routed_expert_hidden_size": 3584,
        "moe_intermediate_size": 3072,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
    }
    config = load_model_config(write_checkpoint(tmp_path, {}, text_config=text_config))
    assert config.fleet_params(64) == FleetParams(896, 64, 3584)
    kernel = config.megakernel(activation_format="fp8", top_k=4)
    assert (kernel.intermediate_size, kernel.activation) == (3072, "situ")
    assert (kernel.top_k, kernel.activation_format) == (4, "fp8")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_act": "situ", "activation_situ_beta": 2}, "activation_situ_beta to 2"),
        ({"swiglu_alpha": 1.0}, "swiglu_alpha to 1.0"),
        ({"swiglu_limits": [0, 7]}, "swiglu_limits"),
        ({"swiglu_limit": -1}, "swiglu_limit to -1"),
        ({"num_experts_per_tok": 9}, "top-k 9 of 8"),
    ],
)
def test_what_the_layer_does_not_compute_is_refused(tmp_path, settings, message):
    with pytest.raises(MoEEpConfigError, match=message):
        load_model_config(write_checkpoint(tmp_path, {}, **settings))
