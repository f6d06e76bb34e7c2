"""What torch and transformers leave on modules, which the core knows even without their plugins."""

from __future__ import annotations

from aitune import hookimpl


@hookimpl
def aitune_ignored_attributes() -> list[str]:
    return ["_aitune", "_compiled_call", "_is_hf_", "_output_capturing", "generation_config"]


@hookimpl
def aitune_traceable_hooks() -> list[str]:
    # torch's only prepare weights, and transformers' do nothing unless an argument asks.
    return ["torch.nn.utils.", "transformers.utils.output_capturing"]
