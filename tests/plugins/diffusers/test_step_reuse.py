import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMPipeline,
    DDIMScheduler,
    DiTPipeline,
    DiTTransformer2DModel,
    EulerDiscreteScheduler,
    HeunDiscreteScheduler,
    UNet2DModel,
)

import aitune.torch as ait
from aitune.errors import IncompatibleHostError
from aitune.plugin import plugin_manager
from aitune_diffusers import plugin
from aitune_diffusers.schedules import schedules
from aitune_diffusers.trajectory import Trajectory
from quality_support import quantizations_of, within

pytestmark = pytest.mark.slow

STEPS, BUDGET = 12, ait.Quality("psnr", 30)


@pytest.fixture(autouse=True)
def no_installed_quantizations():
    with quantizations_of():
        yield


def unconditional():
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = UNet2DModel(8, layers_per_block=1, norm_num_groups=4, add_attention=False, **blocks).eval()
    pipeline = DDIMPipeline(unet, DDIMScheduler(num_train_timesteps=60))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def guided(scheduler=DDIMScheduler):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8}
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()
    pipeline = DiTPipeline(
        DiTTransformer2DModel(out_channels=8, **sizes).eval(), vae, scheduler(num_train_timesteps=60)
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, seeds, **options):
    seeds = torch.as_tensor(seeds).flatten().tolist()
    what = {"class_labels": seeds} if isinstance(pipeline, DiTPipeline) else {"batch_size": len(seeds)}
    options = {"num_inference_steps": STEPS, "output_type": "np", **what, **options}
    return pipeline(generator=[torch.Generator().manual_seed(seed) for seed in seeds], **options).images


def reusing(pipeline, quality=BUDGET):
    options = {"inference_function": lambda seeds: draw(pipeline, seeds), "batch_sizes": [2]}
    return within(quality, pipeline, torch.arange(12), **options)[1]


def denoiser_calls(pipeline, *arguments, **options):
    """The pictures, and how often the denoiser's last layer ran for them."""
    last = pipeline.transformer.proj_out_2 if isinstance(pipeline, DiTPipeline) else pipeline.unet.conv_out
    calls, forward = [], torch.nn.functional.linear if isinstance(last, torch.nn.Linear) else torch.conv2d

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is forward and args[1] is last.weight:
                calls.append(1)
            return func(*args, **kwargs or {})

    draw(pipeline, *arguments, **options)  # a new shape is run by eager too
    with Counting():
        return draw(pipeline, *arguments, **options), len(calls)


def psnr(reference, result):
    return float(np.mean(-10 * np.log10(np.square(reference - result).mean((1, 2, 3)))))


@pytest.mark.parametrize("make", [unconditional, guided])
def test_fewer_steps_are_computed_and_unseen_pictures_hold_the_budget(make):
    pipeline, unseen = make(), range(100, 116)
    quality = reusing(pipeline)
    pictures, calls = denoiser_calls(pipeline, unseen)
    assert quality.is_lossy and f"{calls} of {STEPS} steps" in quality.candidate and calls < STEPS
    assert 30 < psnr(draw(make(), unseen), pictures) < 100 and len(quality.pictures) == 2


def test_settings_that_were_not_judged_run_every_step():
    pipeline, eager = guided(), guided()
    assert reusing(pipeline).is_lossy
    for options in ({"num_inference_steps": STEPS + 3}, {"guidance_scale": 2.0}, {"guidance_scale": 1}):
        assert np.array_equal(draw(pipeline, [1], **options), draw(eager, [1], **options))
    for scheduler in (EulerDiscreteScheduler(60), DDIMScheduler(60, beta_end=0.01)):
        pipeline.scheduler, eager.scheduler = scheduler, copy.deepcopy(scheduler)
        assert np.array_equal(draw(pipeline, [1]), draw(eager, [1]))
    arguments = torch.randn(1, 4, 8, 8), torch.tensor([55]), torch.tensor([3])
    assert torch.equal(pipeline.transformer(*arguments).sample, eager.transformer(*arguments).sample)


def test_a_switch_that_was_not_judged_runs_every_step():
    pipeline = unconditional()
    assert reusing(pipeline).is_lossy
    assert denoiser_calls(pipeline, [1], use_clipped_model_output=True)[1] == STEPS
    assert denoiser_calls(pipeline, [1], output_type="pil", eta=0)[1] < STEPS


def test_a_scheduler_that_repeats_timesteps_holds_the_budget_too():
    pipeline, unseen = guided(HeunDiscreteScheduler), range(100, 108)
    assert reusing(pipeline).is_lossy
    assert 30 < psnr(draw(guided(HeunDiscreteScheduler), unseen), draw(pipeline, unseen)) < 100


def test_no_state_is_kept_between_calls_or_threads():
    pipeline = unconditional()
    assert reusing(pipeline).is_lossy
    alone = [draw(pipeline, [seed]) for seed in range(8)]

    def fail_halfway(_, args):
        if args[1] < 30:
            raise RuntimeError("halfway")

    with pipeline.unet.register_forward_pre_hook(fail_halfway), pytest.raises(RuntimeError, match="halfway"):
        draw(pipeline, [50])
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: draw(pipeline, [seed]), range(8)))
    assert all(np.allclose(one, other, atol=1e-5) for one, other in zip(alone, together, strict=True))


def test_changed_weights_run_every_step():
    pipeline, eager = unconditional(), unconditional()
    assert reusing(pipeline).is_lossy
    with torch.no_grad():
        for unet in (pipeline.unet, eager.unet):
            unet.conv_in.weight.mul_(1.5)
    assert np.array_equal(draw(pipeline, [1]), draw(eager, [1]))


def test_a_budget_that_no_schedule_holds_leaves_the_pipeline_exact():
    pipeline = unconditional()
    quality = reusing(pipeline, ait.Quality("psnr", 99))
    assert not quality.is_lossy and "no faster candidate holds" in quality.message and type(pipeline) is DDIMPipeline
    assert np.array_equal(draw(pipeline, [1]), draw(unconditional(), [1]))


def test_a_checkpoint_keeps_the_schedule_and_names_the_plugin_that_it_needs():
    pipeline = unconditional()
    quality = reusing(pipeline)
    ait.save(pipeline, "pipeline.ait")
    loaded = ait.load(unconditional(), "pipeline.ait")
    assert np.array_equal(draw(loaded, [7]), draw(pipeline, [7])) and denoiser_calls(loaded, [7])[1] < STEPS
    assert ait.get_report(loaded).quality.to_dict() == quality.to_dict()
    name = plugin_manager().get_name(plugin)
    plugin_manager().unregister(plugin)
    try:
        with pytest.raises(IncompatibleHostError, match="aitune-diffusers"):
            ait.load(unconditional(), "pipeline.ait")
    finally:
        plugin_manager().register(plugin, name)


def test_the_pipeline_is_still_saved_and_copied_as_diffusers_does_it():
    pipeline = unconditional()
    assert reusing(pipeline).is_lossy
    pipeline.save_pretrained("saved")
    expected = draw(unconditional(), [1])
    for twin in (DDIMPipeline.from_pretrained("saved"), copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))):
        assert type(twin) is DDIMPipeline and np.allclose(draw(twin, [1]), expected, atol=1e-5)


def test_schedules_compute_the_steps_at_which_predictions_turn():
    start, drift, turn, noise = torch.randn(4, 64, dtype=torch.float64)
    predictions = [start + 0.1 * step * drift + (step >= 9) * turn for step in range(20)]
    latents = [noise - 0.05 * sum(predictions[:step], 0 * noise) for step in range(20)]
    trajectory = Trajectory(20)
    trajectory.add(predictions, latents)
    found = schedules(trajectory)
    assert [len(steps) for steps in found] == sorted({len(steps) for steps in found})
    assert all(9 in steps for steps in found)
    weights, errors = trajectory.extrapolate([2, 4], [5, 9])
    assert weights[0].tolist() == pytest.approx([-0.5, 1.5, 0], abs=1e-4) and errors[0] < 1e-3 and errors[1] > 1
    assert trajectory.influences().tolist() == pytest.approx([0.05] * 20)


def test_a_prediction_follows_the_noise_that_a_stochastic_scheduler_adds():
    picture, *latents = torch.randn(7, 64, dtype=torch.float64)
    trajectory = Trajectory(6)
    trajectory.add([2 * noisy - picture for noisy in latents], latents)
    assert trajectory.is_stochastic()
    assert trajectory.weights([1], 4, is_stochastic=True) == pytest.approx([1, -2, 2], abs=1e-4)


def test_without_noise_no_weight_reads_the_skipped_predictions_out_of_the_latents():
    """They would be the extrapolated ones when it serves, whose errors then grew until pictures were noise."""
    noise, *turns = torch.randn(13, 256, dtype=torch.float64)
    predictions = [noise + 0.1 * sum(turns[: step + 1]) for step in range(12)]
    latents = [3 * noise + turns[0] - 0.02 * sum(predictions[:step], 0 * noise) for step in range(12)]
    trajectory = Trajectory(12)
    trajectory.add(predictions, latents)
    assert not trajectory.is_stochastic()
    assert max(map(abs, trajectory.weights([2, 4, 6], 9, is_stochastic=True))) > 10
    assert max(map(abs, trajectory.weights([2, 4, 6], 9, is_stochastic=False))) < 2
