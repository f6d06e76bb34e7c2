"""Selection, on a clock that the test controls."""

import itertools
import logging
import random

import pytest
import torch

import aitune.torch as ait
from aitune import hookimpl
from aitune.errors import LatencyBudgetError
from aitune.plugin import Candidate, Precision, Transformed
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import (
    CorrectnessCheckError,
    FastestStrategy,
    FirstWinsStrategy,
    LatencyBudgetStrategy,
    MaxThroughputStrategy,
    MinLatencyStrategy,
    TuneStrategy,
    TuneStrategyFindMaxBatchSizeExtension,
)
from aitune.torch.tune_strategy.one_backend_strategy import OneBackendStrategy
from support import Clock, Costly, ExportedProgram, Function, Paced, Snapshot, forced, graphs, mlp, served, trials


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def field(clock):
    """Against eager's 10 + n ms: one backend that is quick to start, one that scales, and one that is slow."""
    costs = {"nimble": lambda n: 1 + 3 * n, "bulk": lambda n: 8 + n / 4, "slow": lambda n: 20 + n}
    return [Paced(name, clock, cost) for name, cost in costs.items()]


def run(clock, strategy, batch_sizes=(1, 16), cost=lambda n: 10 + n):
    return ait.optimize(Costly(clock, cost), torch.randn(2, 3), strategy=strategy, batch_sizes=batch_sizes)


def winners(fast):
    return {name: trial.serves for name, trial in trials(fast).items() if trial.status == "selected"}


def cost_of(clock, fast, size):
    fast(torch.ones(size, 3))
    start = clock.now
    assert fast(torch.ones(size, 3)).eq(2).all()
    return round(1e3 * (clock.now - start), 6)


class Broken(Snapshot):
    def build(self, *args):
        raise KeyError("no such kernel")


def test_fastest_has_a_winner_for_each_batch_size_and_others_use_the_nearest(clock, field):
    fast = run(clock, FastestStrategy(field, profiling_config=clock.config()))
    assert winners(fast) == {"nimble": (1,), "bulk": (16,)}
    assert [cost_of(clock, fast, size) for size in (1, 2, 8, 100)] == [4, 7, 10, 33]
    nimble = trials(fast)["nimble"]
    assert (nimble.latency_ms[1], nimble.speedup[1], nimble.throughput[1]) == pytest.approx((4, 11 / 4, 250))
    assert "not faster than eager" in trials(fast)["slow"].reason


def test_max_throughput_and_min_latency_each_pick_one_backend(clock, field):
    assert winners(run(clock, MaxThroughputStrategy(field, profiling_config=clock.config()))) == {"bulk": (1, 16)}
    fast = run(clock, MinLatencyStrategy(field, profiling_config=clock.config()))
    assert winners(fast) == {"nimble": (1,)}
    assert cost_of(clock, fast, 16) == 26 and served(fast) == (0, 2)  # where it is slower, eager serves


def test_first_wins_takes_the_first_that_builds_is_correct_and_is_faster(clock, field, warned):
    backends = [Broken(name="broken"), Snapshot(torch.neg, "wrong"), *reversed(field)]
    fast = run(clock, FirstWinsStrategy(backends, profiling_config=clock.config()))
    statuses = [trial.status for trial in trials(fast).values()]
    assert statuses == ["failed", "inaccurate", "slower", "selected", "skipped"] and "no such kernel" in warned()


@pytest.mark.parametrize("cls", [FastestStrategy, FirstWinsStrategy, MaxThroughputStrategy, MinLatencyStrategy])
def test_when_nothing_qualifies_the_original_stays_with_a_warning(cls, clock, field, warned):
    fast = run(clock, cls([field[2], Broken()], profiling_config=clock.config()))
    assert cost_of(clock, fast, 1) == 11 and "falls back to eager" in warned()
    assert ait.stats(fast) == {"tuned": 0, "checked": 0, "fallback": 2, "reasons": {"nothing beat the original": 2}}


@pytest.mark.parametrize(("ms", "percent", "selected"), [(9.95, 1.0, False), (9.8, 1.0, True), (9.8, 5.0, False)])
def test_a_gain_has_to_reach_the_threshold(clock, ms, percent, selected):
    options = {"profiling_config": clock.config(), "min_speedup_threshold_percent": percent}
    fast = run(clock, OneBackendStrategy(Paced("near", clock, lambda n: ms), **options), cost=lambda n: 10)
    assert bool(winners(fast)) == selected


def test_a_gain_within_the_noise_is_no_gain(clock):
    noise = random.Random(0)
    jittery = Paced("jittery", clock, lambda n: 97 * noise.lognormvariate(0, 0.5))
    assert not winners(run(clock, OneBackendStrategy(jittery, profiling_config=clock.config()), [1], lambda n: 100))


def test_an_ahead_of_time_backend_wins_a_tie(clock):
    jit, aot = Paced("jit", clock, lambda n: 5), Paced("aot", clock, lambda n: 5.05)
    aot.ahead_of_time = True
    for backends in ([jit, aot], [aot, jit]):
        assert list(winners(run(clock, FastestStrategy(backends, profiling_config=clock.config())))) == ["aot"]


def test_a_hopeless_candidate_is_given_up_early(clock):
    calls = []
    hopeless = Paced("hopeless", clock, lambda n: calls.append(n) or 60_000)
    run(clock, OneBackendStrategy(hopeless, profiling_config=clock.config()).enable_correctness_check(False), [1])
    assert len(calls) == 2


def test_one_backend_raises_the_build_error_or_the_wrong_result():
    with pytest.raises(KeyError, match="no such kernel"):
        ait.optimize(mlp(), torch.randn(2, 8), strategy=OneBackendStrategy(Broken()))
    with pytest.raises(CorrectnessCheckError, match="above the tolerance"):
        ait.optimize(mlp(), torch.randn(2, 8), strategy=OneBackendStrategy(Snapshot(torch.neg)))


def test_switches_waive_the_checks(clock, field):
    fast = run(
        clock, OneBackendStrategy(field[2], profiling_config=clock.config()).enable_performance_validation(False)
    )
    assert winners(fast) == {"slow": (1, 16)} and trials(fast)["slow"].speedup == {}
    fast = run(clock, forced(Snapshot(torch.neg)).enable_correctness_check(False))
    assert fast(torch.ones(77, 3)).eq(-2).all()


def test_latency_budget_takes_the_highest_throughput_that_fits(clock, field):
    config = clock.config(batch_sizes=[1, 2, 4, 8, 16, 32])
    fast = run(clock, LatencyBudgetStrategy(10.5, field, profiling_config=config), batch_sizes=None)
    report = ait.get_report(fast)
    assert list(winners(fast)) == ["bulk"] and (report.batch_size, report.latency_ms) == (8, pytest.approx(10))


def test_latency_budget_raises_even_if_eager_would_fit(clock, field):
    with pytest.raises(LatencyBudgetError, match="best latency was 21 ms: slow"):
        run(clock, LatencyBudgetStrategy(15, field[2:], profiling_config=clock.config()))


def saturating(n):
    return max(16, n)


@pytest.mark.parametrize(
    ("cls", "switch", "batch_sizes", "largest"),
    [
        (MaxThroughputStrategy, None, None, 16),
        (MaxThroughputStrategy, None, [1, 2], 2),
        (MaxThroughputStrategy, False, None, 2),
        (MinLatencyStrategy, None, None, 2),
        (MinLatencyStrategy, True, None, 16),
    ],
)
def test_the_search_for_the_largest_batch_runs_where_it_should(clock, field, cls, switch, batch_sizes, largest):
    strategy = cls(field[1:2], profiling_config=clock.config())
    strategy.set_find_max_batch_size_profiling_config(clock.config(batching=True))
    if switch is not None:
        assert strategy.enable_find_max_batch_size(switch) is strategy
    assert max(trials(run(clock, strategy, batch_sizes, saturating))["bulk"].latency_ms) == largest


@pytest.fixture
def arguments(clock, tmp_path):
    """What a strategy is called with."""

    class Keeping(TuneStrategy):
        def _tune(self, *arguments):
            kept.extend([*arguments[:5], tmp_path / "direct"])
            return TorchEagerBackend().build(arguments[0], *arguments[2:])

    kept = []
    run(clock, Keeping(), [1, 2], saturating)
    return kept


@pytest.mark.slow
def test_the_search_stops_when_memory_runs_out_and_widens_the_graph(clock, arguments):
    def cost(n):
        if n > 4:
            raise torch.OutOfMemoryError
        return 1

    arguments[0].cost = cost
    assert FastestStrategy(profiling_config=clock.config(batching=True)).find_max_batch_size(*arguments) == 4
    assert arguments[2].batch_axis.max == 4
    assert "Batch size 8: out of memory" in (arguments[5] / "find_max_batch_size/build.log").read_text()


def test_a_failed_search_writes_its_error_and_raises(arguments):
    with pytest.raises(KeyError):
        FastestStrategy().set_find_max_batch_size_default_backend_class(Broken).find_max_batch_size(*arguments)
    assert "no such kernel" in (arguments[5] / "find_max_batch_size/error.log").read_text()


def test_a_strategys_methods_work_on_their_own(clock, field, arguments, caplog):
    module, name, graph, data, device, folder = arguments
    strategy = FirstWinsStrategy(field, profiling_config=clock.config())
    with caplog.at_level(logging.INFO, "aitune"):
        strategy.tune_dry_run(*arguments)
    assert "FirstWinsStrategy(nimble, bulk, slow)" in caplog.text and not folder.exists()
    backend = strategy.tune(*arguments)
    assert backend.describe() == "nimble" and backend.infer(torch.ones(2, 3)).eq(2).all()
    strategy.check_correctness(backend, name, graph, data)
    for edit in (lambda y: y * torch.nan, lambda y: y[:, :1], lambda y: y + 1):
        with pytest.raises(CorrectnessCheckError, match="Snapshot is wrong on Costly"):
            strategy.check_correctness(Snapshot(edit).build(module, graph, data, device, folder), name, graph, data)
    twin = strategy.clone().enable_correctness_check(False)
    twin.backends.pop()
    assert len(strategy.backends) == 3 and type(twin) is FirstWinsStrategy


def test_default_profiling_config_has_the_powers_of_two():
    config = TuneStrategy.default_profiling_config(max_batch_size=20, window_size=4, throughput_backoff_limit=3)
    assert config.batch_sizes == [1, 2, 4, 8, 16] and config.measurement_stop_strategy.window_size == 4
    assert config.profiling_stop_strategy.throughput_backoff_limit == 3


@pytest.mark.parametrize(("which", "status"), [(1, "selected"), (2, "slower"), (3, "inaccurate")])
def test_what_a_users_own_strategy_builds_is_checked_too(clock, field, which, status):
    class Own(TuneStrategyFindMaxBatchSizeExtension):
        def __init__(self, backend, **kwargs):
            super().__init__(**kwargs)
            self.backend = backend

        def _tune(self, module, name, graph_spec, data, device, cache_dir):
            return self.backend.build(module, graph_spec, data, device, cache_dir)

    fast = run(clock, Own([*field, Snapshot(torch.neg)][which], profiling_config=clock.config()))
    assert graphs(fast)[0].trials[0].status == status and fast(torch.ones(1, 3)).eq(2).all()


class InPlace(TuneStrategy):
    """Builds what `pick` finds, as a user's own strategy does."""

    def __init__(self, backend, pick=lambda self: self.backend):
        self.backend, self.pick = backend, pick
        self.enable_performance_validation(False)

    def _tune(self, module, name, graph_spec, data, device, cache_dir):
        return self.pick(self).build(module, graph_spec, data, device, cache_dir)


@pytest.mark.parametrize("held", [True, False])
def test_a_backend_that_is_built_in_place_never_answers_for_another_module(held):
    backend, x, models = Snapshot(), torch.randn(2, 8), [mlp(), mlp()]
    strategy = InPlace(backend) if held else InPlace(None, lambda _: backend)
    wrappers = [ait.Module(model, strategy=strategy) for model in models]
    ait.tune(lambda x: [wrapper(x) for wrapper in wrappers], x)
    torch.testing.assert_close([wrapper(x) for wrapper in wrappers], [model(x) for model in models])
    assert sum(served(wrapper)[0] for wrapper in wrappers) == (2 if held else 1)


def test_a_users_own_strategy_exports_for_any_batch_size():
    fast = ait.optimize(mlp(), torch.randn(4, 8), strategy=InPlace(ExportedProgram()))
    for size in (1, 2, 7):
        fast(torch.randn(size, 8))
    assert served(fast) == (3, 0)


def test_a_configurations_default_sizes_stop_where_throughput_does(clock):
    strategy = FastestStrategy([Paced("linear", clock, lambda n: n)], profiling_config=clock.config(batching=True))
    fast = ait.optimize(Costly(clock, lambda n: 2 * n).eval(), torch.randn(2, 3), strategy=strategy)
    assert list(graphs(fast)[0].trials[0].latency_ms) == [1, 2]


def test_strategies_are_given_to_graphs_in_order():
    model = Function(lambda x, mode: x + 1)
    fast = ait.Module(model, strategies=[forced(Snapshot(name=name)) for name in ("one", "two")])
    ait.tune(lambda x: (fast(x, "a"), fast(x, "b")), torch.randn(2, 3))
    assert [graph.selected[0].candidate for graph in graphs(fast)] == ["one", "two"]
    with pytest.raises(ValueError, match="has 3 graphs, but strategies has 2"):
        ait.tune(lambda x: [fast(x, mode) for mode in "abc"], torch.randn(2, 3))


def test_offered_candidates_go_by_priority_and_stand_bys_wait(clock, register):
    class Offering(Paced):
        @classmethod
        def offer_candidates(cls, target):
            paced = lambda name: Paced(name, clock, lambda n: 1)  # noqa: E731
            offers = [(paced("last"), 997), (Broken(name="first"), 999), (paced("second"), 998)]
            return [Candidate(backend, priority, "mine") for backend, priority in offers]

    class Plugin:
        @hookimpl
        def aitune_backends(self):
            return [Offering]

        @hookimpl
        def aitune_select_strategy(self):
            return FirstWinsStrategy(profiling_config=clock.config())

    register(Plugin())
    found = trials(run(clock, None))
    assert [(name, trial.status) for name, trial in found.items()][:3] == [
        ("first", "failed"),
        ("second", "selected"),
        ("last", "skipped"),
    ]
    assert any("TorchInductorAotBackend" in name for name in found)


def test_a_stand_by_at_a_precision_that_was_too_low_is_not_built(register):
    class Offering(Snapshot):
        @classmethod
        def offer_candidates(cls, target):
            rounded = [Transformed(Snapshot(name=name), [Precision(torch.bfloat16)]) for name in "ab"]
            return [Candidate(backend, 999 - rank, "mine") for rank, backend in enumerate([*rounded, Snapshot()])]

    class Plugin:
        @hookimpl
        def aitune_backends(self):
            return [Offering]

    register(Plugin())
    strategy = FirstWinsStrategy().enable_performance_validation(False)
    found = list(trials(ait.optimize(mlp(), torch.randn(2, 8), strategy=strategy, tolerance=1e-4)).values())
    assert [trial.status for trial in found[:3]] == ["inaccurate", "skipped", "selected"]


@pytest.mark.parametrize(
    ("errors", "statuses"),
    [([1, 0, 0], ["inaccurate", "correct", "skipped"]), ([1, 1, 0], ["inaccurate", "inaccurate", "skipped"])],
)
def test_one_stand_by_is_built_at_a_precision_that_another_candidate_bore(register, errors, statuses):
    def rounded(name, error):
        shifted = Snapshot(lambda results: tuple(y + error for y in results), name)
        return Transformed(shifted, [Precision(torch.bfloat16)])

    class Offering(Snapshot):
        @classmethod
        def offer_candidates(cls, target):
            mates = [Candidate(rounded(f"mate {n}", error), 998 - n, "mine") for n, error in enumerate(errors)]
            return [Candidate(rounded("other", 0), 999), *mates]

    class Plugin:
        @hookimpl
        def aitune_backends(self):
            return [Offering]

    register(Plugin())
    found = trials(ait.optimize(mlp(), torch.randn(2, 8), tolerance=0.1, time_budget_s=9))
    mates = [trial.status for name, trial in found.items() if name.startswith("mate")]
    assert ["correct" if status in ("selected", "slower") else status for status in mates] == statuses


@pytest.mark.parametrize("backends", [[], [TorchEagerBackend], TorchEagerBackend(), ["eager"]])
def test_backends_must_be_a_list_of_instances(backends):
    with pytest.raises((TypeError, ValueError), match=r"[Bb]ackend"):
        FirstWinsStrategy(backends)


def test_a_rival_that_is_too_noisy_to_beat_eager_does_not_unseat_one_that_does():
    clock, costs = Clock(), itertools.cycle([40, 41, 62, 105, 140])
    backends = [Paced("steady", clock, lambda _: 65), Paced("noisy", clock, lambda _: next(costs))]
    strategy = FastestStrategy(backends, profiling_config=clock.config())
    fast = ait.optimize(Costly(clock, lambda _: 70), torch.randn(1, 4), strategy=strategy, batch_sizes=[1])
    assert {name: trial.status for name, trial in trials(fast).items()} == {"steady": "selected", "noisy": "slower"}


def test_timings_from_a_busier_moment_are_stated_on_one_scale():
    clock, load = Clock(), [1]

    class Later(Paced):
        def build(self, *args):
            load[0] = 4
            return self

    backends = [Paced("first", clock, lambda _: 10 * load[0]), Later("later", clock, lambda _: 8 * load[0])]
    strategy = LatencyBudgetStrategy(20, backends, profiling_config=clock.config())
    fast = ait.optimize(Costly(clock, lambda _: 30 * load[0]), torch.randn(1, 4), strategy=strategy, batch_sizes=[1])
    assert {name: trial.latency_ms[1] for name, trial in trials(fast).items()} == pytest.approx(
        {"first": 10, "later": 8}
    )
    assert trials(fast)["later"].status == "selected"
