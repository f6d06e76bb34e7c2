"""The kernels inside an AOTInductor package."""

import pytest
import torch
from generators import build, prompts, tuned_to_generate
from torch.profiler import ProfilerActivity, profile

import aitune.torch as ait
from aitune.plugin import Blockwise
from aitune.torch.backend import TorchInductorAotBackend


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "by_layers"), [("llama", False), ("gpt2", False), ("llama", True)])
def test_generate_runs_the_kernels_at_any_batch_size_and_after_a_load(name, by_layers):
    model = build(name, "cuda").half()
    backend = TorchInductorAotBackend(freezing=not by_layers, plugin_rewrites=("decode_kernels",))
    fast = tuned_to_generate(model, Blockwise(backend) if by_layers else backend)
    ait.save(fast, "m.ait")
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    for candidate in (fast, ait.load(build(name, "cuda").half(), "m.ait")):
        for rows, kernel in [(1, "gemv_kernel"), (3, "gemm_kernel"), (70, "gemm_kernel")]:
            batch = prompts(model, *[9] * rows)
            result = candidate.generate(**batch, **options)
            with torch.no_grad():
                expected = model(result.sequences[:, :-1]).logits[:, -5:].float()
            assert (torch.stack(result.logits, 1) - expected).norm() < 1e-2 * expected.norm()
            with profile(activities=[ProfilerActivity.CUDA]) as profiled:
                candidate.generate(**batch, **options)
            launched = " ".join(event.key for event in profiled.key_averages())
            assert kernel in launched and "attention_kernel" in launched
        assert ait.stats(candidate)["fallback"] == 0
