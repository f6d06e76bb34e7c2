from pathlib import Path

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune._base.host import describe_host, package_version
from aitune._builtin.cli import main
from aitune._cache import store
from aitune._cache.fingerprint import folded, key_of
from aitune.plugin import CompiledBackend, Job
from aitune.torch import backend as backends
from aitune.torch.tune_strategy import FastestStrategy, ProfilingConfig
from backend_support import jobs_here
from support import forced, graphs, mlp, run_python, served, tuned

X = torch.linspace(-1, 1, 12).reshape(3, 4)


def compile_weights(folder):
    (folder / "compiled").write_bytes((folder / "weights").read_bytes())


class Baked(CompiledBackend):
    """Bakes a linear layer's weights into its artifact, as compilers do."""

    artifact_names = ("compiled",)
    jobs = 0

    def __init__(self, level=0):
        self.level = level

    def make_job(self, module, graph_spec, data, device, cache_dir):
        Baked.jobs += 1
        torch.save(module.state_dict(), cache_dir / "weights")
        return Job(f"{__name__}:compile_weights", cache_dir, ("weights",), ("compiled",))

    def open_artifacts(self, folder, device):
        self.state = torch.load(folder / "compiled")

    def run_flat(self, tensors):
        return [nn.functional.linear(tensors[0], **self.state)]

    def describe(self):
        return "Baked"


@pytest.fixture
def builds():
    """Tunes a model, checks its answer, and returns how many jobs that took and whether the verdict was cached."""

    def tune(model, x=X, backend=None, **options):
        before, fast = Baked.jobs, tuned(model, x, backend or Baked(), **options)
        torch.testing.assert_close(fast(x), model(x))
        assert served(fast) == (1, 0)
        return Baked.jobs - before, graphs(fast)[0].cached

    with jobs_here():
        yield tune


def test_the_same_model_again_is_neither_built_nor_measured(builds):
    model = nn.Linear(4, 2)
    assert [builds(model), builds(model), builds(model, clear_cache=True)] == [(1, False), (0, True), (1, False)]
    assert builds(model, time_budget_s=200) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TorchInductorAotBackend", "ONNXRuntimeBackend"])
def test_two_models_of_one_class_get_their_own_compiled_code(name):
    models = [nn.Linear(4, 2), nn.Linear(4, 2)]
    wrappers = [tuned(model, X, getattr(backends, name)()) for model in models]
    torch.testing.assert_close([wrapper(X) for wrapper in wrappers], [model(X) for model in models])
    assert list(map(served, wrappers)) == [(1, 0), (1, 0)]


def test_a_setting_that_is_a_tuple_is_in_the_key(builds):
    model = nn.Linear(4, 2)
    model.window = (3, 3)
    builds(model)
    model.window = (5, 5)
    assert builds(model) == (1, False)


def test_whatever_matters_is_in_the_key(builds, monkeypatch):
    model = nn.Linear(4, 2)
    builds(model)
    assert builds(nn.Linear(4, 2)) == builds(model, X[None]) == builds(model, backend=Baked(1)) == (1, False)
    model.bias.data[0] += 1e-3
    assert builds(model) == (1, False)
    host = describe_host(torch.device("cpu"))
    monkeypatch.setattr("aitune._cache.fingerprint.describe_host", lambda _: {**host, "device_name": "another"})
    assert builds(model) == (1, False)


def test_an_upgrade_of_a_library_that_a_plugin_drives_is_in_the_key(builds, monkeypatch):
    model = nn.Linear(4, 2)
    builds(model)
    upgraded = lambda name: "99" if name == "onnxscript" else package_version(name)  # noqa: E731
    monkeypatch.setattr("aitune._cache.fingerprint.package_version", upgraded)
    assert builds(model) == (1, False)


def test_a_build_is_not_reused_for_wider_ranges(builds):
    model = nn.Linear(4, 2)
    builds(model)
    before, wider = Baked.jobs, forced(Baked())
    wider.profiling_config = ProfilingConfig(batch_sizes=[64])
    (graph,) = graphs(ait.optimize(model, X, strategy=wider))
    assert Baked.jobs == before + 1 and 64 in graph.selected[0].serves


def test_a_built_in_method_is_keyed_with_its_owner():
    assert key_of({"limit": 1}.get) == key_of({"limit": 1}.get) != key_of({"limit": 2}.get)
    assert None is not key_of(torch.dist) != key_of(torch.cdist)


@pytest.mark.slow
def test_another_process_finds_the_same_builds_and_verdicts():
    script = """
        import torch
        from torch import dist
        import aitune.torch as ait
        from aitune._cache.fingerprint import key_of
        from aitune._search.candidates import collect_offers
        from aitune.plugin import CudaGraphs, Target
        from support import graphs, small_bert, tokens, tuned

        class Offers(ait.backend.TorchEagerBackend):
            def build(self, module, graph_spec, data, device, cache_dir):
                offers = collect_offers(Target(torch.nn.Conv2d(1, 1, 1), graph_spec, device, 0.5))
                print(*(key_of(CudaGraphs(offer.backend)) for offer in offers.candidates), file=open("keys", "w"))
                return super().build(module, graph_spec, data, device, cache_dir)

        torch.manual_seed(0)
        model, data = small_bert(), tokens(2, 8)
        tuned(model, data, Offers(), clear_cache=True)
        tuned(model, data, metric=lambda expected, actual: float(dist(expected[0], actual[0])))
        print(*open("keys").read().split(), *sorted(ait.config.cache_dir.glob("builds/*/*")), sep="\\n")
    """
    first, second = (run_python(script, env={"PYTHONHASHSEED": seed}).stdout.split() for seed in "12")
    assert first == second and "None" not in first
    assert sum("plan-" in line for line in first) == 2 and len(first) > 8


@pytest.mark.parametrize("damage", ["compiled", "plan.json"])
def test_a_damaged_entry_is_built_again(builds, damage):
    model = nn.Linear(4, 2)
    builds(model)
    for file in ait.config.cache_dir.rglob(damage):
        file.write_text("damaged")
    assert not builds(model)[1]


def test_a_verdict_reached_while_memory_was_short_is_not_kept():
    class Starved(Baked):
        def make_job(self, *args):
            raise MemoryError

    model, strategy = nn.Linear(4, 2), FastestStrategy([Starved(), Baked()]).enable_performance_validation(False)
    with jobs_here():
        assert [graphs(ait.optimize(model, X, strategy=strategy))[0].cached for _ in range(2)] == [False, False]


def test_an_entry_in_use_is_neither_shared_nor_dropped():
    with store.graph_folder("m", "key") as first, store.graph_folder("m", "key") as second:
        store.clear()
        assert first != second and first.exists() and second.exists()


def test_the_oldest_entries_go_when_it_is_full():
    ait.config.cache_max_gb = 2.5e-3
    for name in "abcd":
        with store.graph_folder(name, "key") as folder:
            (folder / "artifact").write_bytes(bytes(10**6))
    tuned(nn.Linear(4, 2), X)
    assert [entry.path.name[0] for entry in store.entries()] == ["c", "d", "L"]


def test_clearing_spares_what_is_not_ours_and_what_is_serving(builds, capsys):
    model = nn.Linear(4, 2)
    fast = tuned(model, X, Baked())
    mine = ait.config.cache_dir / "builds" / "mine"
    mine.mkdir()
    main(["cache"])
    main(["cache", "clear"])
    listed = capsys.readouterr().out
    assert "1 entries" in listed and "0 entries" in listed and mine.exists()
    torch.testing.assert_close(ait.load(nn.Linear(4, 2), ait.save(fast, "m"))(X), model(X))


def test_a_name_stays_inside_the_cache(builds, tmp_path):
    tuned(ait.Module(nn.Linear(4, 2), name="../../../x"), X, Baked())
    assert all(entry.path.parent == tmp_path / "cache/builds" for entry in store.entries()) and store.entries()


def test_a_cache_that_cannot_be_written_warns(builds, warned):
    Path("file").touch()
    ait.config.cache_dir = "file/cache"
    assert builds(nn.Linear(4, 2)) == (1, False) and "cannot be written" in warned()


def test_the_newer_switch_for_tf32_is_accepted_and_keyed():
    model, x = mlp(), torch.randn(2, 8)
    tuned(model, x)
    assert graphs(tuned(model, x))[0].cached
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        (graph,) = graphs(tuned(model, x))
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert graph.selected and not graph.cached


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_that_are_folded_before_they_are_hashed_still_show_every_change(dtype):
    weight = torch.randn(301, 127).to(dtype)
    changed = [weight.clone() for _ in range(4)]
    changed[0][7, 5], changed[1][-1, -1] = -weight[7, 5], -weight[-1, -1]
    changed[2][0, 1:4:2] *= -1  # the same bit of two words
    changed[3][[1, 2]] = weight[[2, 1]]
    results = {folded(tensor).numpy().tobytes() for tensor in (weight, weight.clone(), -weight, *changed)}
    assert len(results) == 6 and len(folded(weight)) < weight.nbytes / 4
