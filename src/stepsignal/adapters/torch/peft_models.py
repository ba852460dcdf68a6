"""Finds what the PEFT library has made of a model, without importing that library."""

from __future__ import annotations

import sys
from typing import Any, Iterator, Mapping

import torch

#: LoRA's named initialisations that leave the base's weights alone.
_HARMLESS_INITIALISATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora")


def peft_models_in(module: Any) -> list[Any]:
    """Return the modules in this one that PEFT has wrapped, or has put adapters into."""
    peft = sys.modules.get("peft")
    if peft is None:
        return []

    def has_adapters(part: Any) -> bool:
        configs: Any = vars(part).get("peft_config")  # a user's own module may have one too
        is_by_name = isinstance(configs, dict) and bool(configs)
        return is_by_name and all(isinstance(one, peft.PeftConfig) for one in configs.values())

    parts = module.modules()
    return [part for part in parts if isinstance(part, peft.PeftModel) or has_adapters(part)]


def tensors_to_save(model: Any) -> Iterator[Any]:
    """Yield the tensors of a PEFT model that a script may not make alike twice, even if frozen.

    Every adapter is among them, active or not. So is the original of a module in
    ``modules_to_save``, which is often a new head, and a weight that an initialisation such as
    PiSSA has rewritten, since a decomposition differs from machine to machine.
    """
    rewrites_base = any(map(_rewrites_base, model.peft_config.values()))
    for part in model.modules():
        names = [*getattr(part, "adapter_layer_names", ()), *getattr(part, "other_param_names", ())]
        names += ["prompt_encoder", *(["original_module"] if "modules_to_save" in names else [])]
        for name, child in part.named_children():
            if name in names:
                yield from (*child.parameters(), *child.buffers())
            elif name == "base_layer" and rewrites_base:
                # Quantized weights could not be loaded.
                plain = (one for one in child.parameters() if not hasattr(one, "quant_state"))
                yield from filter(torch.is_floating_point, plain)


def _rewrites_base(config: Any) -> bool:
    name = getattr(config, "init_lora_weights", None)
    return isinstance(name, str) and name.lower() not in _HARMLESS_INITIALISATIONS


def merges_in(module: Any) -> dict[str, Any]:
    """Return, for each layer that has adapters merged into its weight, which they are.

    An adapter does not learn while it is merged, so a merge in a layer that trains is temporary.
    """
    return {
        name: {
            "adapters": list(part.merged_adapters),
            "is_temporary": any(weight.requires_grad for weight in part.parameters()),
        }
        for name, part in module.named_modules()
        if vars(part).get("merged_adapters")
    }


def why_merges_conflict(module: Any, saved: Mapping[str, Any]) -> str | None:
    """Return why weights that were saved with these merges cannot be loaded now, or None."""
    for name, merge in merges_in(module).items():
        if merge["adapters"] != saved.get(name, {}).get("adapters"):
            return (
                f"{name} has the adapters {merge['adapters']} merged into its weight, and had not "
                "when the snapshot was saved; call unmerge_adapter() first"
            )
    return None


def follow_merges(module: Any, saved: Mapping[str, Any]) -> None:
    """Tell the layers which merges their loaded weights have, and undo the temporary ones."""
    for name, layer in module.named_modules():
        if name in saved and not layer.merged_adapters:
            layer.merged_adapters = list(saved[name]["adapters"])
            if saved[name]["is_temporary"]:
                layer.unmerge()
