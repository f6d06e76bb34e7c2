"""Quantised weights, from the transform to compiled kernels."""

import pytest
import torch
from block_support import Traced
from generators import build, prompts, tuned_to_generate

import aitune.torch as ait
from aitune.plugin import Blockwise, Transformed
from aitune.torch.backend import TorchEagerBackend, TorchInductorAotBackend
from aitune_kernels.formats import dequantize, quantize
from aitune_kernels.transform import QuantizedWeights
from quality_support import quantizations_of, within
from support import mlp, run_python, served, tuned

pytest.importorskip("triton")


@pytest.mark.slow
def test_a_model_that_reads_its_layers_weights_still_generates():
    backend = Transformed(TorchEagerBackend(), [QuantizedWeights("int8")])
    fast = tuned_to_generate(build("t5"), backend, tolerance=0.2)
    fast.generate(**prompts(fast, 4, 7), max_new_tokens=4, min_new_tokens=4)
    assert served(fast) == (2, 0)


@pytest.mark.slow
def test_a_step_is_built_block_by_block_under_the_transform_with_its_head():
    backend = Transformed(Blockwise(Traced()), [QuantizedWeights("int8")])
    fast = tuned_to_generate(build("llama"), backend, tolerance=0.2)
    assert "3 blocks on 2 builds" in str(ait.get_report(fast))
    ait.save(fast, "m.ait")
    loaded, batch = ait.load(build("llama"), "m.ait"), prompts(fast, 4, 7)
    assert torch.equal(*(model.generate(**batch, max_new_tokens=4) for model in (fast, loaded)))
    assert served(loaded) == (1, 0)


@pytest.mark.slow
def test_a_compile_job_takes_weights_that_no_kernel_matched_and_a_checkpoint_keeps_them():
    model, x = mlp(32), torch.randn(4, 32)
    fast = tuned(model, x, Transformed(TorchInductorAotBackend(), [QuantizedWeights("int4", ["2"])]), tolerance=0.5)
    ait.save(fast, "m.ait")
    loaded, rounded = ait.load(mlp(32), "m.ait"), dequantize(*quantize(model[0].weight, "int4"))
    torch.testing.assert_close(loaded(x), model[1:](x @ rounded.T + model[0].bias))
    assert served(loaded) == (1, 0)


@pytest.mark.slow
def test_the_matmul_kernels_compile_for_a_gpu_in_every_format():
    """The interpreter accepts much that the compiler refuses, and compiling takes no GPU."""
    code = """
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from aitune_kernels.ops.linear import gemm_kernel, gemv_kernel

        sizes = dict(K=512, N0=100, N1=0, N2=0, TRANSPOSED=False, ACTIVATION="silu", BLOCK_K=128)
        one_row = dict(NORM="rms", EPS=1e-5, WHOLE_K=512, BLOCK_N=4)
        for stored, bits, group in [("bf16", 0, 0), ("i8", 0, 0), ("i8", 8, 0), ("fp8e4nv", 0, 0), ("u8", 4, 128)]:
            types = dict.fromkeys(["x", "gain", "y0", *["s0", "s_up"] * (stored != "bf16")], "*bf16")
            types |= {"w0": f"*{stored}", "w_up": f"*{stored}", "row_count": "i32"}
            for kernel, more in [(gemv_kernel, one_row | {"BITS": bits}), (gemm_kernel, dict(BLOCK_M=16, BLOCK_N=64))]:
                signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
                constants = {name: None for name in signature if name not in types} | sizes | more | {"GROUP": group}
                assert triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)).asm["cubin"]
    """
    run_python(code, env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": "triton"})


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.05), ("fp8", 0.2), ("int4", 0.7)])
def test_generate_runs_on_quantised_weights_at_any_batch_size(kind, error):
    if kind == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")
    model = build("llama", "cuda").half()
    compiler = TorchInductorAotBackend(freezing=True, plugin_rewrites=("decode_kernels",))
    fast = tuned_to_generate(model, Transformed(compiler, [QuantizedWeights(kind)]), tolerance=2.0)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    for rows in (1, 3, 70):
        result = fast.generate(**prompts(model, *[9] * rows), **options)
        with torch.no_grad():
            expected = model(result.sequences[:, :-1]).logits[:, -5:].float()
        assert 2e-3 < (torch.stack(result.logits, 1) - expected).norm() / expected.norm() < error
    assert served(fast) == (3, 0)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_they_are_offered_under_a_quality_budget(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("aitune_kernels.plugin._BY_BLOCK_BYTES", 0)
    model = build("llama", "cuda").half()
    with quantizations_of("aitune_kernels"):
        options = {"inference_function": lambda ids: model.generate(ids, max_new_tokens=4), "batch_sizes": [4]}
        _, quality = within(ait.Quality("agreement", 0.5), model, prompts(model, *[6] * 64)["input_ids"], **options)
    assert "int8 weights" in quality.candidate and ("block by block" in quality.candidate) == is_large
