import pytest
import torch

import aitune.torch as ait
from aitune.plugin import Target, decode_constant
from aitune.torch.backend import TorchInductorAotBackend
from aitune.torch.tune_strategy import FastestStrategy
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


@pytest.mark.parametrize(("lengths", "allowed"), [(range(4, 16), False), ([4, 8] * 6, True), ([4] * 12, True)])
def test_cudnn_attention_is_left_out_where_each_call_has_a_new_length(lengths, allowed):
    switches = []

    class Watching(Snapshot):
        def build(self, *arguments):
            switches.append(decode_constant(TorchInductorAotBackend().make_job(*arguments).options["switches"]))
            return super().build(*arguments)

    tuned(mlp(), [torch.randn(length, 8) for length in lengths], Watching(), batch_sizes=[1])
    assert [found["cudnn"] for found in switches] == [allowed]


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
