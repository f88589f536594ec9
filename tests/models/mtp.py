"""Tiny checkpoints with an MTP layer, in each family's published layout."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.checkpoint.gguf_models import FAMILIES, FULL, LINEAR
from tests.models.conformance import save_random

_HYBRID = {"layer_types": [LINEAR, FULL, FULL], "num_hidden_layers": 3}
SETTINGS = {
    "qwen3_5": FAMILIES["qwen3_5"] | _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe": FAMILIES["qwen3_5_moe"] | _HYBRID,
    "qwen4_exp": FAMILIES["qwen4_exp"] | _HYBRID,
    "glm4_moe": FAMILIES["glm4_moe"] | {"num_hidden_layers": 3},
    "glm4_moe_lite": FAMILIES["glm4_moe_lite"]
    | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]},
    "deepseek_v3": FAMILIES["deepseek_v3"] | {"num_hidden_layers": 3},
}


def save_with_mtp(folder, family, **settings):
    """A model is saved, and its last layer becomes the MTP layer. Returns that model."""
    whole = save_random(folder, SETTINGS[family] | settings)
    last = whole.config.num_hidden_layers - 1
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": last}
    config |= {
        name: config[name][:last] for name in ("layer_types", "mlp_layer_types") if name in config
    }
    tensors, size = load_file(folder / "model.safetensors"), config["hidden_size"]
    generator = torch.Generator().manual_seed(0)

    def norm(mean, width=size):
        return mean + 0.2 * torch.randn(width, generator=generator)

    def matrix(inputs):
        return torch.randn(size, inputs, generator=generator) * inputs**-0.5

    if family.startswith("qwen"):
        config["mtp_num_hidden_layers"], prefix = 1, "mtp"
        layer = f"model.layers.{last}."
        tensors = {k.replace(layer, "mtp.layers.0."): x for k, x in tensors.items()}
        own = {"pre_fc_norm_embedding": norm(0), "pre_fc_norm_hidden": norm(0)}
        if family == "qwen4_exp":
            own["pre_fc_norm_hidden"] = norm(0, config["hc_count"] * size)
            own |= {"fc_embedding": matrix(size), "fc_hidden": matrix(size)}
            for name in ("hc_norm", "input_mix_weight_down", "input_mix_weight_up"):
                name = f"hyper_connection_mixer.{name}"
                own[name] = tensors[f"model.{name}.weight"].flip(0)
        else:
            own |= {"fc": matrix(2 * size), "norm": norm(0)}
    else:
        config["num_nextn_predict_layers"], prefix = 1, f"model.layers.{last}"
        own = {name: norm(1) for name in ("enorm", "hnorm", "shared_head.norm")}
        own |= {"eh_proj": matrix(2 * size), "shared_head.head": tensors["lm_head.weight"].clone()}
    tensors |= {f"{prefix}.{name}.weight": values for name, values in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return whole


def load_oracles(folder):
    """transformers' model, and its MtpModel."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    # transformers has these only for some of the families, and for their published sizes.
    config = model.config
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = config.layer_types[-1:] if hasattr(config, "layer_types") else None
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]
    return model, MtpModel.from_pretrained(model).eval()


def mtp_pass(mtp, hidden, next_ids):
    positions = torch.arange(1, next_ids.shape[1] + 1)[None]
    return mtp.forward_layer(0, hidden, positions, None, input_ids=next_ids)
