"""Adapters from peft, and their export."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from raysharded.export.command import export
from tests.models.conformance import peft_adapter


def adapt(model, folder, without=(), **settings):
    """An adapter on the text model's linears and experts, with two ranks and two scales."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and "vis" not in name
        if name.rpartition(".")[2] not in ("lm_head", *without)
    ]
    stacks = [name for name, x in model.named_parameters() if x.dim() == 3 and "experts." in name]
    torch.manual_seed(0)
    usual = {"target_modules": names, "target_parameters": stacks or None}
    usual |= {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"k_proj": 5}}
    return peft_adapter(model, folder, **usual | settings)


def write_adapter(model, folder, rank_of):
    """For what peft cannot adapt. `rank_of` takes a linear's name, and gives 0 to leave it out."""
    shapes = Checkpoint(LoadOptions(model=model)).spec.matrix_shapes()
    ranks = {name: rank for name in shapes if (rank := int(rank_of(name)))}
    torch.manual_seed(0)
    matrices = {
        f"base_model.model.{name}.lora_{matrix}.weight": 0.05 * torch.randn(shape)
        for name, rank in ranks.items()
        for matrix, shape in (("A", (rank, shapes[name][1])), ("B", (shapes[name][0], rank)))
    }
    folder.mkdir()
    save_file(matrices, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 4}
    config |= {"target_modules": [*ranks], "rank_pattern": ranks}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def exported(model, adapter, output, file_format="safetensors", **options):
    options = LoadOptions(model=model, **{"dtype": "float32"} | options)
    return export(options, str(adapter), output, file_format)


def load_merged(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    is_whole = "ConditionalGeneration" in config["architectures"][0]
    auto = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", **settings
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval().requires_grad_(False)


def write_notes(adapter, **notes):
    (adapter / "raysharded.json").write_text(json.dumps({"version": 2, **notes}))
