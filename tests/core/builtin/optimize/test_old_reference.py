"""The whole call is checked on tuned code also where the inference function calls the module itself."""

import torch
from torch import nn

import aitune.torch as ait
from support import Snapshot, forced, served


def test_it_reaches_tuned_code_which_sees_the_classes_as_they_were_traced():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    class Guarded(Snapshot):
        def infer(self, x):
            seen.append((bool(callers), vars(Model)["forward"] is forward))
            return super().infer(x)

    def function(x):
        callers.append(x)
        try:
            return model(x) + 1
        finally:
            callers.pop()

    model, forward, seen, callers = Model(4, 4).eval(), Model.forward, [], []
    fast = ait.optimize(model, torch.randn(4, 4), inference_function=function, strategy=forced(Guarded()))
    assert (True, True) in seen and all(is_own for _, is_own in seen)
    assert ait.get_report(fast).end_to_end_error == 0 and served(fast) == (0, 0) and Model.forward is forward
