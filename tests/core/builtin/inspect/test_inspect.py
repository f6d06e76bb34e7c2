import pytest
import torch
from pipelines import Pipeline, Slow, Stack, latent_diffusion
from torch import nn

import aitune.torch as ait
from support import mlp

DATA = torch.randn(2, 8)


def inspected(obj, **options):
    return ait.inspect(obj, DATA, number_of_iterations=2, warmup_iterations=1, **options)


def names(info, **options):
    return [entry.name for entry in info.get_modules(**options)]


def test_lists_what_ran_and_counts_no_time_twice():
    info = inspected(Pipeline())
    entries = {entry.name: entry for entry in info.get_modules()}
    assert {name: entry.calls for name, entry in entries.items()} == {"net": 6, "vae.decoder": 2}
    assert entries["net"].total_time >= 0.024
    assert sum(entry.total_time for entry in entries.values()) <= info.total_execution_time
    first, second = info.get_modules()
    assert first.total_time >= second.total_time
    between = (first.share + second.share) / 2
    assert names(info, limit=1) == names(info, min_execution_percentage=between) == [first.name]
    assert names(info, min_execution_ratio=between) == [first.name]


def test_describe_prints_the_summary(capsys):
    inspected(Pipeline()).describe()
    text = capsys.readouterr().out
    for part in ("Module Execution Summary", "Avg Time (s)", "# of layers", "vae.decoder", "float32", "iterations: 2"):
        assert part in text


def test_depth_chooses_the_level():
    assert names(inspected(Stack())) == ["Stack"]
    assert sorted(names(inspected(Stack(), min_depth=1))) == ["blocks.0", "blocks.1", "blocks.2"]
    assert names(inspected(Pipeline(), max_depth=0)) == ["net"]


def test_leaves_the_model_torch_and_the_random_state_alone():
    model, call, state = Stack(), nn.Module._call_impl, torch.get_rng_state()
    ait.inspect(model, input_data=DATA, inference_function=lambda x: model(x + torch.rand(())))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ait.inspect(model, torch.ones(2, 3))
    assert model.count == 0 and nn.Module._call_impl is call and torch.equal(state, torch.get_rng_state())


def test_wrap_replaces_entries_and_tune_reaches_them():
    pipe = Pipeline()
    expected = pipe(DATA)
    assert ait.wrap(pipe, inspected(pipe).get_modules()) is pipe
    assert isinstance(pipe.vae.decoder, ait.Module) and not isinstance(pipe.unused, ait.Module)
    assert {module.name for module in ait.tune(pipe, DATA, dry_run=True).modules} == {"net", "vae.decoder"}
    assert torch.equal(pipe(DATA), expected)
    model = mlp()
    assert isinstance(ait.wrap(model, inspected(model).get_modules()), ait.Module)


def test_bad_input_is_named():
    info = inspected(mlp())
    with pytest.raises(TypeError, match="holds modules"):
        inspected(lambda x: x)
    with pytest.raises(TypeError, match="dataset or input_data"):
        ait.inspect(mlp())
    with pytest.raises(ValueError, match="number_of_iterations"):
        ait.inspect(mlp(), DATA, number_of_iterations=0)
    with pytest.raises(ValueError, match="fraction"):
        info.get_modules(90)
    with pytest.raises(ValueError, match="is not in this"):
        ait.wrap(mlp(), info.get_modules())
    with pytest.raises(TypeError, match="get_modules"):
        ait.wrap(mlp(), info)


def test_a_name_cannot_steer_the_terminal():
    text = str(inspected(type("\x1b[2J[red]x", (Slow,), {})(0)))
    assert "\x1b" not in text and "[red]x" in text


def test_diffusers_pipeline():
    pipe, generate = latent_diffusion()
    info = ait.inspect(pipe, torch.randn(1, 4, 8), generate, 1, 0)
    assert set(names(info)) == {"unet", "vae.decoder", "vae.post_quant_conv"}


@pytest.mark.gpu
def test_asynchronous_work_counts_for_the_module_that_launched_it():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.heavy, self.light = nn.Linear(8192, 8192), nn.Linear(8, 8)

        def forward(self, x):
            return self.light(self.heavy(x)[:1, :8]).cpu()

    info = ait.inspect(Pair().cuda(), torch.randn(8192, 8192, device="cuda"), min_depth=1)
    assert names(info, min_execution_ratio=0.7) == ["heavy"]
