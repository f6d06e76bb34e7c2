import pytest
import torch
from transformers import BatchEncoding

import aitune.torch as ait
from aitune.plugin import Target, decode_constant
from aitune.torch.backend import TorchInductorAotBackend
from aitune.torch.tune_strategy import FastestStrategy
from aitune_backend_inductor.blocks import _gpu_compilers
from support import Snapshot, mlp, trials, tuned


@pytest.mark.parametrize(("limit", "first"), [(1 << 20, "TorchInductorAot"), (1, "TorchInductorJit")])
def test_a_large_module_goes_to_torch_compile_first(monkeypatch, limit, first):
    monkeypatch.setattr("aitune_backend_inductor.aot.LARGE_BYTES", limit)
    fast = ait.optimize(mlp(), torch.randn(2, 8), strategy=FastestStrategy(), time_budget_s=9)  # too short to build
    assert next(name for name in trials(fast) if "Inductor" in name).startswith(first)


@pytest.mark.parametrize(("layer", "wanted"), [(torch.nn.Linear(8, 8), False), (torch.nn.Conv2d(3, 8, 4, 4), True)])
def test_channels_last_is_tried_only_for_convolutions(layer, wanted):
    fast = ait.optimize(layer, torch.randn(2, 3, 8, 8), time_budget_s=9)
    assert any("channels-last" in name for name in trials(fast)) == wanted


@pytest.mark.gpu
@pytest.mark.parametrize(("after", "wanted"), [(torch.nn.BatchNorm2d(8), True), (torch.nn.ReLU(), False)])
def test_code_that_folds_no_batch_norm_is_the_first_stand_by(after, wanted):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), after).cuda().eval()
    fast = ait.optimize(model, torch.randn(2, 3, 8, 8, device="cuda"), time_budget_s=9)
    _, _, stand_by, *_ = (name for name in trials(fast) if "Inductor" in name and "plugin_rewrites" not in name)
    assert "fp16" in stand_by
    assert ("freezing" not in stand_by) == wanted


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 4)

    def forward(self, x, **vectors):
        return self.layer(x.float()[..., None]) + sum(vector[:, None, None] for vector in vectors.values())


def _batches(lengths, dtype, names):
    vectors = {name: torch.rand(8) for name in names.split()}
    return [BatchEncoding({"x": (9 * torch.rand(8, length)).to(dtype), **vectors}) for length in lengths]


def _watched(lengths, dtype, vectors, watch):
    seen = []

    class Watching(Snapshot):
        def build(self, *arguments):
            seen.append(watch(*arguments))
            return super().build(*arguments)

    tuned(Mixer(), _batches(lengths, dtype, vectors), Watching(), batch_sizes=[1])
    return seen


@pytest.mark.parametrize(
    ("lengths", "dtype", "vectors", "allowed"),
    [
        pytest.param([4, 8], torch.long, "", False, id="two batches of text"),
        pytest.param([4, 8], torch.long, "step", False, id="text with a number for each row"),
        pytest.param([4, 8], torch.float32, "", False, id="two batches of sound"),
        pytest.param([4, 8], torch.float32, "input_lengths", False, id="sound with its lengths"),
        pytest.param([4, 8], torch.float32, "wav_lens", False, id="sound with its lengths, abbreviated"),
        pytest.param([4, 8], torch.float32, "step seq_len", True, id="a denoiser that takes lengths too"),
        pytest.param([4, 8], torch.float32, "step", True, id="a denoiser at two sizes"),
        pytest.param(range(4, 16), torch.float32, "step", False, id="a denoiser at any size"),
        pytest.param([4, 4], torch.long, "", True, id="one length"),
    ],
)
def test_cudnn_attention_is_left_out_where_calls_bring_new_lengths(lengths, dtype, vectors, allowed):
    def is_allowed(*arguments):
        return decode_constant(TorchInductorAotBackend().make_job(*arguments).options["switches"])["cudnn"]

    assert _watched(lengths, dtype, vectors, is_allowed) == [allowed]


@pytest.mark.parametrize("dtype", [torch.long, torch.float32], ids=["text", "sound"])
def test_blocks_get_no_cudnn_attention_where_calls_bring_new_lengths(dtype):
    def kernels(module, graph, data, device, folder):
        return {compiler.attention for compiler in _gpu_compilers(Target(module, graph, device, 1e-2))}

    assert _watched([4, 8], dtype, "", kernels) == [{"flash"}]


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "is_stand_by"), [([16, 24], True), ([16, 16], False)])
def test_group_norms_of_free_sizes_are_compiled_without_their_rewrite_only_if_need_be(sizes, is_stand_by):
    groups = {}

    class Watching(Snapshot):
        def build(self, module, graph_spec, data, device, cache_dir):
            offered = TorchInductorAotBackend.offer_candidates(Target(module, graph_spec, device, 0.01))
            groups.update({str(candidate.backend.describe()): candidate.group for candidate in offered})
            return super().build(module, graph_spec, data, device, cache_dir)

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GroupNorm(2, 8)).cuda().eval()
    tuned(model, [torch.randn(3, size, size, device="cuda") for size in sizes], Watching(), batch_sizes=[1])
    assert [group is not None for name, group in groups.items() if "rewrites=True" in name] == [is_stand_by]
