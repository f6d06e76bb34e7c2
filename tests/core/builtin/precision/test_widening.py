import pytest
import torch

import aitune.torch as ait
from aitune._builtin import stacks
from aitune.plugin import Target
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import FirstWinsStrategy
from support import graphs, mlp, served


@pytest.mark.parametrize(
    ("dtype", "features", "is_widened"),
    [
        (torch.bfloat16, ["avx2"], True),
        (torch.float16, ["amx_bf16"], True),
        (torch.bfloat16, ["avx512_bf16"], False),
        (torch.float32, ["avx2"], False),
    ],
)
def test_half_precision_is_tried_in_fp32_on_a_cpu_that_emulates_it(dtype, features, is_widened, monkeypatch):
    class Wrapped(FirstWinsStrategy):
        def _tune(self, module, name, graph_spec, data, device, cache_dir):
            self.backends = stacks.with_default_wrappers(TorchEagerBackend, Target(module, graph_spec, device, 1e-2))
            return super()._tune(module, name, graph_spec, data, device, cache_dir)

    monkeypatch.setattr(stacks, "cpu_features", lambda: features)
    model, x = mlp().to(dtype), torch.randn(4, 8, dtype=dtype)
    fast = ait.optimize(model, x, strategy=Wrapped().enable_performance_validation(False))
    assert graphs(fast)[0].selected[0].candidate == "TorchEagerBackend" + " + fp32" * is_widened
    ait.save(fast, "m.ait")
    loaded = ait.load(mlp().to(dtype), "m.ait")
    torch.testing.assert_close(loaded(x), model(x), atol=2e-2, rtol=2e-2)
    assert served(loaded) == (1, 0) and next(model.parameters()).dtype == dtype
