"""A program written against a release keeps working. The JSON was written by commit 0fe4568, and is never edited."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import aitune.torch as ait
from aitune.errors import NotCoveredError
from aitune.torch.tune_strategy import FastestStrategy
from released_interface import interface
from support import Clock, Costly, Function, Paced, Snapshot, mlp, tuned

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface.json").read_text())
# Users are handed these, and never construct them.
HANDED_OUT = {f"aitune.plugin:{name}" for name in ("Result", "StepCode", "TunedStep")}


def split(written):
    """The parameters that can be given by position, and the others."""
    end = next((at for at, text in enumerate(written) if text.startswith("*")), len(written))
    return written[:end], set(written[end:]) - {"*"}


def still_takes(old, new):
    (old_first, old_rest), (new_first, new_rest) = split(old), split(new)
    optional = all("=" in text or text.startswith("*") for text in set(new) - set(old))
    return new_first[: len(old_first)] == old_first and old_rest <= {*new_first, *new_rest} and optional


def test_only_optional_parameters_may_be_added():
    old = ["a", "b=1", "*", "c=2"]
    assert still_takes(old, ["a", "b=1", "d=0", "*", "c=2", "e=3"])
    for new in (["a", "d=0", "b=1", "*", "c=2"], ["a", "b=2", "*", "c=2"], ["a", "b=1"], [*old, "e"]):
        assert not still_takes(old, new)


def test_names_parameters_hooks_flags_and_variables_remain():
    now = interface()
    assert not RELEASED.keys() - now.keys()
    pinned = {name: old for name, old in RELEASED.items() if old is not None and name not in HANDED_OUT}
    assert {name: now[name] for name, old in pinned.items() if not still_takes(old, now[name] or [])} == {}


def test_a_pickled_wrapper_loads():
    wrapper = pickle.loads((HERE / "wrapper.pickle").read_bytes())
    assert isinstance(wrapper, ait.Module) and wrapper(torch.ones(1, 8)).shape == (1, 4)


def reasons(fast):
    stats = ait.stats(fast)
    assert stats["fallback"] == sum(stats["reasons"].values())
    return list(stats["reasons"])


def raising(error):
    def edit(_):
        raise error

    return edit


@pytest.mark.parametrize(
    ("edit", "rows", "reason"),
    [
        (raising(NotCoveredError("no")), 2, "the backend does not take this shape"),
        (raising(RuntimeError("no")), 9, "the backend does not take this shape"),
        (raising(RuntimeError("no")), 2, "the backend failed"),
        (torch.neg, 9, "the backend's answer was off for this shape"),
    ],
)
def test_the_reasons_for_a_backends_faults(edit, rows, reason):
    edits = [torch.clone]
    fast = tuned(mlp(), torch.randn(2, 8), Snapshot(lambda result: edits[-1](result)))
    edits.append(edit)
    fast(torch.randn(rows, 8))
    assert reasons(fast) == [reason]


def test_the_reason_after_an_audit():
    edits = [torch.clone]
    fast = tuned(mlp(), torch.randn(2, 8), Snapshot(lambda result: edits[-1](result)))
    edits.append(torch.neg)
    ait.config.audit_every = 1
    fast(torch.randn(2, 8))
    assert reasons(fast) == ["an audit found the backend's answer off"]


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda fast, x: fast(x[0]), "no tuned graph covers the call"),
        (lambda fast, x: fast(x.requires_grad_()), "an input requires a gradient"),
        (lambda fast, x: torch.func.vmap(fast)(x[None]), "the call is being traced"),
        (lambda fast, x: (fast[0].bias.detach().add_(1), fast(x)), "the module changed after tuning"),
        (lambda fast, x: (ait.invalidate(fast), fast(x)), "ait.invalidate was called"),
    ],
)
def test_the_reasons_for_calls_that_tuned_code_leaves_alone(act, reason):
    fast = tuned(mlp(), torch.randn(2, 8), Snapshot())
    act(fast, torch.randn(2, 8))
    assert reasons(fast) == [reason]


def test_the_reasons_that_tuning_leaves():
    x, clock = torch.randn(2, 8), Clock()
    slow = FastestStrategy([Paced("slow", clock, lambda _: 2)], profiling_config=clock.config())
    wrong = FastestStrategy([Snapshot(torch.neg)])
    expected = {
        "not tuned": ait.Module(mlp()),
        "nothing beat the original": ait.optimize(Costly(clock, lambda _: 1), x, strategy=slow),
        "no candidate was built and found correct": ait.optimize(Function(lambda x: x + 1), x, strategy=wrong),
        "it changes its arguments in place.": tuned(Function(lambda x: x.add_(1)), x),
        "time_budget_s was spent before its turn": tuned(Function(lambda x: x + 1), x, time_budget_s=1e-6),
    }
    for reason, fast in expected.items():
        fast(x)
        assert reasons(fast) == [reason]
