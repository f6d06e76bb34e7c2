"""A model whose weights a library moves runs eager, says why, and stays where it was put."""

import itertools

import pytest
import torch
from block_support import blocks_run, by_blocks, stack
from pipelines import latent_diffusion

import aitune.torch as ait
from aitune._spec.state import preserved_state
from aitune.errors import CheckpointError
from support import Snapshot, graphs, served, tuned

pytestmark = pytest.mark.slow


def places(*modules):
    return [(name, t.device, t.dtype) for m in modules for name, t in (*m.named_parameters(), *m.named_buffers())]


def reasons(obj):
    return "\n".join(graph.reason for graph in graphs(obj))


def dispatched(folder, on_disk):
    from accelerate import dispatch_model

    device_map = {**dict.fromkeys(("blocks.0", "blocks.1", "blocks.2", "blocks.3", "head"), "cpu")}
    device_map |= dict.fromkeys(on_disk, "disk")
    return dispatch_model(stack(), device_map, main_device="cpu", offload_dir=folder, force_hooks=True)


@torch.no_grad()
@pytest.mark.parametrize(
    ("through_function", "options"), list(itertools.product([False, True], [{}, {"device": "cpu"}]))
)
@pytest.mark.parametrize("on_disk", [["blocks.0"], ["blocks.2", "head"]])
def test_layers_on_disk_stay_there_and_the_rest_is_tuned(tmp_path, on_disk, through_function, options):
    model, x = dispatched(tmp_path / "offload", on_disk), torch.randn(3, 8)
    before, expected = places(model), model(x)
    fast = tuned(model, x, Snapshot(), inference_function=model if through_function else None, **options)
    torch.testing.assert_close(fast(x), expected)
    assert places(model) == before
    assert f"accelerate's offloading moves the weights of {on_disk[0]}" in reasons(fast)
    names = {module.name for module, graph in ait.get_report(fast).graphs() if graph.selected}
    assert names and not any(name.startswith(tuple(on_disk)) for name in names)


def test_a_device_map_with_nothing_offloaded_is_tuned_block_by_block(tmp_path):
    model = dispatched(tmp_path / "offload", [])
    assert blocks_run(by_blocks(model, torch.randn(2, 8)), model, torch.randn(3, 8)) == 4


@torch.no_grad()
def test_a_pretrained_model_with_a_device_map_generates_as_before(tmp_path, warned):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained("model")
    device_map = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
    device_map |= dict.fromkeys(("model.layers.1", "lm_head"), "disk")
    model = LlamaForCausalLM.from_pretrained("model", device_map=device_map, offload_folder=tmp_path / "offload")
    ids, before = torch.randint(3, 50, (2, 4)), places(model)

    def generate(target, ids):
        return target.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, pad_token_id=0)

    expected = generate(model, ids)
    fast = tuned(model, ids, inference_function=lambda ids: generate(model, ids))
    assert torch.equal(generate(fast, ids), expected) and places(model) == before
    assert "accelerate's offloading moves the weights of" in reasons(fast)


def offload_layers(pipe):
    """What `enable_sequential_cpu_offload` does. It would ask for "cpu:0", which accelerate does not take."""
    from accelerate import cpu_offload

    for model in (pipe.unet, pipe.vae):
        cpu_offload(model, torch.device("cpu"))


OFFLOADERS = {
    "model CPU offload": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "accelerate's offloading": offload_layers,
    "layerwise casting": lambda pipe: pipe.unet.enable_layerwise_casting(torch.bfloat16, torch.float32),
}


def check_pipeline(pipe, generate, prompt, feature):
    expected, before = generate(prompt), places(pipe.unet, pipe.vae)
    tuned(pipe, prompt, inference_function=generate, batch_sizes=[1])
    torch.testing.assert_close(generate(prompt), expected)
    assert places(pipe.unet, pipe.vae) == before
    unet = [graph for module, graph in ait.get_report(pipe).graphs() if module.name == "unet"]
    assert unet and all(feature in graph.reason and not graph.selected for graph in unet)


@pytest.mark.parametrize("feature", OFFLOADERS)
def test_a_pipeline_with_offload_hooks_runs_its_denoiser_eager(feature):
    pipe, generate = latent_diffusion()
    OFFLOADERS[feature](pipe)
    check_pipeline(pipe, generate, torch.randn(1, 4, 8), feature)


def test_a_pipeline_is_tuned_once_its_offloading_is_removed():
    pipe, generate = latent_diffusion()
    prompt = torch.randn(1, 4, 8)
    pipe.enable_model_cpu_offload(device="cpu")
    check_pipeline(pipe, generate, prompt, "model CPU offload")
    expected = generate(prompt)
    pipe.remove_all_hooks()
    tuned(pipe, prompt, inference_function=generate, batch_sizes=[1])
    torch.testing.assert_close(generate(prompt), expected)
    assert served(pipe.unet)[0] == 2


def test_buffers_that_moved_with_the_weights_are_not_put_back():
    norm = torch.nn.BatchNorm1d(4)
    with preserved_state([norm]):
        norm.to("meta")
    assert {device.type for _, device, _ in places(norm)} == {"meta"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "feature"),
    [
        ("enable_model_cpu_offload", "model CPU offload"),
        ("enable_sequential_cpu_offload", "accelerate's offloading"),
    ],
)
def test_a_pipeline_that_offloads_from_a_gpu_runs_its_denoiser_eager(method, feature):
    pipe, generate = latent_diffusion()
    getattr(pipe, method)()
    check_pipeline(pipe, generate, torch.randn(1, 4, 8), feature)


def to_disk_by_accelerate(model, folder):
    from accelerate import disk_offload

    disk_offload(model.blocks[1], folder, torch.device("cpu"))


def to_disk_by_diffusers(model, folder):
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(model, "cpu", num_blocks_per_group=1, offload_to_disk_path=str(folder))


@torch.no_grad()
def test_groups_that_diffusers_keeps_on_disk_run_eager(tmp_path):
    model, x = stack(), torch.randn(2, 8)
    expected = model(x)
    to_disk_by_diffusers(model, tmp_path / "groups")
    fast = tuned(model, x, Snapshot())
    torch.testing.assert_close(fast(x), expected)
    assert "group offloading" in reasons(fast)


@torch.no_grad()
@pytest.mark.parametrize("tune", [by_blocks, lambda model, x: tuned(model, x, Snapshot())], ids=["blocks", "whole"])
def test_offloading_that_starts_after_tuning_is_noticed(tmp_path, tune):
    model, x = stack(), torch.randn(2, 8)
    fast, expected = tune(model, x), model(x)
    to_disk_by_accelerate(model, tmp_path / "offload")
    torch.testing.assert_close(fast(x), expected)
    assert ait.stats(fast)["tuned"] == 0 and model.blocks[1].up.weight.is_meta


@torch.no_grad()
@pytest.mark.parametrize("offload", [to_disk_by_accelerate, to_disk_by_diffusers])
def test_weights_that_are_kept_elsewhere_are_neither_saved_nor_replaced(tmp_path, offload):
    model, x = stack(), torch.randn(2, 8)
    fast, expected = by_blocks(model, x), model(x)
    ait.save(fast, "model.ait")
    offload(model, tmp_path / "offload")
    with pytest.raises(CheckpointError, match=r"cannot be saved while .* offloading"):
        ait.save(fast, "model.ait")
    with pytest.raises(CheckpointError, match="Load first, then offload"):
        ait.load(model, "model.ait")
    torch.testing.assert_close([model(x), ait.load(stack(), "model.ait")(x)], [expected] * 2)
