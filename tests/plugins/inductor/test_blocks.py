"""AOTInductor as the compiler of repeated blocks."""

import zipfile
from pathlib import Path

import pytest
import torch
from block_support import notes, stack
from generators import build, prompts, tuned_to_generate
from torch import nn

import aitune.torch as ait
from aitune.plugin import Blockwise, CudaGraphs
from aitune.torch.backend import TorchInductorAotBackend
from aitune.torch.tune_strategy import FastestStrategy
from aitune_backend_inductor import shared_weights
from aitune_backend_inductor.blocks import DEEP_REPEATS, BlockCompiler, OneDnnVariant
from support import Function, run_python, served, trials, tuned

BY_BLOCKS = "TorchInductorAotBackend + block by block"
SHAPES = (2, 512), (512, 256), (256, 128)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr("aitune_backend_inductor.aot.LARGE_BYTES", 1)


def planned(model, x):
    ((_, graph),) = ait.tune(ait.Module(model), x, dry_run=True).graphs()
    return [name for name in graph.planned if not name.startswith("TorchEager")]


@pytest.mark.parametrize(("count", "wanted"), [(DEEP_REPEATS - 1, False), (DEEP_REPEATS, True)])
def test_blocks_come_first_for_a_deep_model(count, wanted):
    names = planned(stack(count), torch.randn(2, 8))
    assert names[0].startswith(BY_BLOCKS) == any("block" in name for name in names) == wanted


def test_blocks_come_first_for_a_large_model(all_are_large):
    assert planned(stack(2), torch.randn(2, 8))[0].startswith(BY_BLOCKS)


def test_a_half_precision_that_the_cpu_emulates_is_widened_first(monkeypatch):
    monkeypatch.setattr("aitune._builtin.stacks.cpu_features", lambda: ["avx2"])
    names = planned(stack(DEEP_REPEATS).bfloat16(), torch.randn(2, 8).bfloat16())
    assert names[0] == f"{BY_BLOCKS} + fp32" and BY_BLOCKS in names
    assert all(name.endswith("+ fp32") for name in names if name.startswith("ONNX"))


def test_onnx_runtime_is_not_offered_bf16_that_it_has_no_kernels_for(monkeypatch):
    monkeypatch.setattr("aitune._builtin.stacks.cpu_features", lambda: ["avx512_bf16"])
    names = planned(stack(2).bfloat16(), torch.randn(2, 8).bfloat16())
    assert names and not any(name.startswith("ONNX") for name in names)


@pytest.mark.slow
def test_a_decode_steps_layers_are_compiled_once_with_onednn():
    model = build("llama")
    fast, batch = tuned_to_generate(model, Blockwise(OneDnnVariant())), prompts(model, 4, 70, 9)
    assert torch.equal(fast.generate(**batch, max_new_tokens=6), model.generate(**batch, max_new_tokens=6))
    assert "2 blocks on 1 build" in notes(fast) and served(fast) == (1, 0)
    assert any("'onednn_linears': 7" in log.read_text() for log in ait.config.cache_dir.rglob("build.log"))


@pytest.mark.slow
def test_a_new_process_finds_the_class_that_loads_each_variant():
    ids = {cls.backend_id for cls in (BlockCompiler, *BlockCompiler.__subclasses__())}
    assert "aitune_backend_inductor.blocks:OneDnnVariant" in ids  # released checkpoints name it
    run_python(f"from aitune.plugin import find_backend; assert all(map(find_backend, {sorted(ids)}))")


@pytest.mark.slow
@torch.no_grad()
def test_a_checkpoint_holds_each_weight_once_and_loads_with_no_compiler():
    model, x = stack(6, width=512), torch.randn(3, 512)
    fast = tuned(model, x, Blockwise(BlockCompiler()))
    assert notes(fast) == "6 blocks on 1 build"
    ait.save(fast, "model.ait")
    with zipfile.ZipFile("checkpoints/model.ait") as archive:
        code = sum(member.file_size for member in archive.infolist() if not member.filename.startswith("weights/"))
    assert code < sum(weight.nbytes for weight in model.blocks[0].parameters())
    torch.save((x, model(x)), "answer.pt")
    program = """
        import sys, torch, aitune.torch as ait
        from block_support import stack

        x, expected = torch.load("answer.pt")
        with torch.device("meta"):
            model = stack(6, width=512)
        with torch.no_grad():
            fast = ait.load(model, "model.ait")
            torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-4)
            model.load_state_dict(stack(6, width=512).state_dict(), assign=True)
            fast(x)
            with torch.profiler.profile() as profile:
                answer = fast(x)
            torch.testing.assert_close(answer, model(x), rtol=1e-4, atol=1e-4)
        assert not any("gelu" in event.name for event in profile.events())
        assert ait.stats(fast)["tuned"] == 3 and "torch._inductor.compile_fx" not in sys.modules
    """
    run_python(program, env={"PATH": "", "CXX": "/nowhere"})


@pytest.mark.slow
@torch.no_grad()
def test_the_variant_for_gpus_compiles_an_encoder_layer_with_a_lora():
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "image_size": 32}
    model = ViTModel(ViTConfig(num_hidden_layers=2, **sizes))
    name = next(name for name, part in model.named_modules() if isinstance(part, nn.Linear)).rpartition(".")[2]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=[name], init_lora_weights=False), model)
    model, x = model.eval().bfloat16(), torch.randn(2, 3, 32, 32).bfloat16()
    fast = tuned(model, x, Blockwise(BlockCompiler("flash", fused=True, is_variant=True)))
    for layer in model.modules():
        if hasattr(layer, "set_scale"):
            layer.set_scale("default", 3.0)
    torch.testing.assert_close(fast(x).last_hidden_state, model(x).last_hidden_state, rtol=0.05, atol=0.05)
    assert notes(fast) == "2 blocks on 1 build" and served(fast) == (1, 0)


@pytest.mark.slow
@torch.no_grad()
def test_that_variant_joins_two_streams_at_any_batch_size_and_resolution():
    from diffusers import SD3Transformer2DModel

    sizes = {"joint_attention_dim": 8, "caption_projection_dim": 32, "pooled_projection_dim": 8}
    model = SD3Transformer2DModel(num_layers=3, num_attention_heads=2, attention_head_dim=16, **sizes).eval()

    def sample(side, *batch):
        shapes = {"hidden_states": (16, side, 8), "encoder_hidden_states": (5, 8), "pooled_projections": (8,)}
        return {name: torch.randn((*batch, *shape)) for name, shape in {**shapes, "timestep": ()}.items()}

    fast = tuned(model, [sample(side) for side in (8, 8, 12, 12)], Blockwise(BlockCompiler(fused=True)))
    for call in (sample(10, 1), sample(12, 2)):
        torch.testing.assert_close(fast(**call).sample, model(**call).sample, rtol=1e-4, atol=1e-4)
    assert notes(fast) == "3 blocks on 2 builds" and served(fast) == (2, 0)
    assert sum("'join_streams': 3" in log.read_text() for log in ait.config.cache_dir.rglob("build.log")) >= 2


def small_dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=64, num_layers=3, sample_size=16)
    return model.eval().to("cuda", torch.bfloat16)


@pytest.mark.gpu
def test_a_small_deep_model_gets_only_whole_builds_on_a_gpu():
    assert not any("block" in name for name in planned(stack(DEEP_REPEATS).cuda(), torch.randn(2, 8, device="cuda")))


@pytest.mark.gpu
@pytest.mark.slow
@torch.no_grad()
def test_a_large_models_blocks_and_their_variants_run_under_one_cuda_graph(all_are_large):
    model, x = small_dit(), torch.randn(2, 4, 16, 16, device="cuda", dtype=torch.bfloat16)
    given = torch.tensor([5, 9], device="cuda"), torch.tensor([1, 2], device="cuda")
    strategy = FastestStrategy().enable_performance_validation(False)
    fast = ait.optimize(model, x, inference_function=lambda x: model(x, *given), batch_sizes=[2], strategy=strategy)
    assert trials(fast)[f"{BY_BLOCKS} + CUDA graphs"].status in ("selected", "slower")
    assert all(trial.status == "skipped" for name, trial in trials(fast).items() if "InductorJit" in name)


@pytest.mark.gpu
@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("assign", [False, True])
def test_cuda_graphs_follow_new_weights_and_keep_their_checks(assign):
    model, x = stack(width=64).cuda(), torch.randn(2, 64, device="cuda")
    ait.save(tuned(model, x, CudaGraphs(Blockwise(TorchInductorAotBackend())), batch_sizes=[2]), "model.ait")
    fast = ait.load(model, "model.ait")
    for _ in range(2):
        model.load_state_dict(stack(width=64).cuda().state_dict(), assign=assign)
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-3)
    with torch.profiler.profile() as profile:
        fast(x)
    assert served(fast) == (7, 0) and any("cudaGraphLaunch" in event.name for event in profile.events())
    model.blocks[0].up.weight.fill_(torch.nan)
    assert fast(x).isnan().all()


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3), nn.SiLU()) for _ in "ab")

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("by_blocks", [True, False])
@torch.no_grad()
def test_a_tensor_that_is_both_contiguous_and_channels_last_is_read_as_it_was_traced(by_blocks, device):
    """Its strides decide the layout of a convolution's result, which compiled code takes for known."""
    # A GPU's code keeps the traced layouts wherever the batch size is free.
    backend = TorchInductorAotBackend(inductor_configs={"layout_optimization": False})
    if by_blocks:
        model, x = Convolutions().to(device, memory_format=torch.channels_last), torch.randn(2, 16, 9, 9, device=device)
    else:
        model, x = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Flatten()).to(device), torch.randn(2, 1, 9, 9, device=device)
    fast = tuned(model.eval(), x, Blockwise(backend) if by_blocks else backend, batch_sizes=[2])
    x = x.to(memory_format=torch.channels_last)
    torch.testing.assert_close(fast(x), model(x), atol=1e-3, rtol=1e-2)
    assert served(fast) == (1, 0)


def test_a_job_gets_only_the_sizes_of_a_blocks_weights():
    program = torch.export.export(Function(lambda x, a, b: x @ a @ b), tuple(map(torch.randn, SHAPES)))
    with shared_weights.large_inputs_left_out(program):
        torch.export.save(program, "block.pt2")
    assert Path("block.pt2").stat().st_size < 100_000 and not program.example_inputs[0][1].is_meta
    loaded = torch.export.load("block.pt2")
    shared_weights.fill_in(loaded, ())
    x, a, b = loaded.example_inputs[0]
    assert torch.equal(x, program.example_inputs[0][0]) and (a.shape, b.shape) == SHAPES[1:]
    assert a.data_ptr() == b.data_ptr() and not a.any()


@pytest.mark.slow
@pytest.mark.gpu
@torch.no_grad()
def test_a_unets_blocks_pass_pictures_of_any_size_in_channels_last():
    from diffusers import UNet2DConditionModel

    stages = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    sizes = {"cross_attention_dim": 32, "attention_head_dim": 2, "norm_num_groups": 8, "use_linear_projection": True}
    unet = UNet2DConditionModel(block_out_channels=(64,), layers_per_block=2, **stages, **sizes)
    unet, text = unet.to("cuda", torch.bfloat16).eval(), torch.randn(2, 3, 32, device="cuda").bfloat16()
    step, x = torch.tensor(500, device="cuda"), torch.randn(2, 4, 32, 32, device="cuda").bfloat16()

    def denoise(latents):
        return unet(latents, step, text), unet(latents[..., :24, :20].contiguous(), step, text)

    backend = Blockwise(BlockCompiler(), max_unrolled=16, channels_last=True)
    fast, new = tuned(unet, x, backend, inference_function=denoise, batch_sizes=[2]), x[..., :28, :18].contiguous()
    expected = unet(new, step, text).sample.float()
    assert (fast(new, step, text).sample - expected).norm() < 0.03 * expected.norm()
    assert served(fast) == (1, 0) and "eager" not in notes(fast)
