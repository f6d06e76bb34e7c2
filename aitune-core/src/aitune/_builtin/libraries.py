"""What torch and the Hugging Face libraries leave on modules, which the core knows even without their plugins."""

from __future__ import annotations

import torch

from aitune import hookimpl
from aitune._spec.offload import Storing

_DIFFUSERS_HOOKS = {"group_offloading": "diffusers' group offloading", "layerwise_casting": "layerwise casting"}


@hookimpl
def aitune_ignored_attributes() -> list[str]:
    return ["_aitune", "_compiled_call", "_is_hf_", "_output_capturing", "generation_config"]


@hookimpl
def aitune_traceable_hooks() -> list[str]:
    # torch's only prepare weights, and transformers' do nothing unless an argument asks.
    return ["torch.nn.utils.", "transformers.utils.output_capturing"]


@hookimpl
def aitune_find_offloader(module: torch.nn.Module) -> str | None:
    outer = vars(module).get("_hf_hook")
    for hook in getattr(outer, "hooks", [outer]):
        if type(hook).__name__ == "CpuOffload":
            return "model CPU offload"
        if getattr(hook, "offload", None) is True:
            return Storing("accelerate's offloading")
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    if getattr(getattr(hooks.get("group_offloading"), "group", None), "offload_to_disk_path", None):
        return Storing("diffusers' group offloading to disk")
    return next((feature for name, feature in _DIFFUSERS_HOOKS.items() if name in hooks), None)
