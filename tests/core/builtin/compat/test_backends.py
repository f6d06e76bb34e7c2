"""A backend written with `_build` and `_infer`, its files and its settings."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune.errors import CheckpointError
from aitune.torch import backend as backends
from aitune.torch.backend import ArtifactPath, Backend, BackendConfig, TorchEagerBackend
from support import Snapshot, graphs, mlp, served, trials, tuned

X = torch.randn(2, 8)
VALUES = {"path": Path("/no/such/file"), "dtype": torch.half, "blob": b"\0\1", 3: [(1.5, None), {"a"}]}


def linear():
    return nn.Linear(8, 4).eval()


@dataclasses.dataclass
class MatmulConfig(BackendConfig):
    level: int = 1
    flags: list = dataclasses.field(default_factory=list)


class Matmul(Backend):
    """Keeps the weight in a file of a folder, and the bias as a tensor."""

    is_jit, values = False, VALUES

    def __init__(self, config=None):
        super().__init__()
        self.config, self.steps = config or MatmulConfig(), []

    def key(self):
        return self.config.key()

    def describe(self):
        return f"Matmul({self.config.describe()})"

    def _build(self, module, graph_spec, data, cache_dir):
        (cache_dir / "engine").mkdir(exist_ok=True)
        torch.save(module.weight.detach(), cache_dir / "engine/weight.pt")
        (cache_dir / "notes.txt").write_text("built")
        self.engine = ArtifactPath.from_existing(cache_dir / "engine", root=cache_dir)
        self.notes, self.bias = ArtifactPath(cache_dir, "notes.txt"), module.bias.detach().clone()
        self._activate()
        return self

    def _infer(self, x):
        return x @ self.weight.T + self.bias

    def _activate(self):
        self.weight = torch.load(self.engine.path / "weight.pt").to(self.device)

    def _deactivate(self):
        self.weight = None

    def _deploy(self):
        self.steps.append(("deployed", self.device, self.notes.path.read_text()))
        self._activate()

    def to_dict(self):
        files = {"engine": self.engine, "notes": self.notes}
        return {"config": self.config.to_dict(), "bias": self.bias, "values": self.values, **files}

    @classmethod
    def from_dict(cls, module, state_dict):
        backend = cls(MatmulConfig.from_dict(state_dict.pop("config")))
        vars(backend).update(state_dict)
        cls.loaded = backend
        return backend


def test_it_is_tuned_saved_and_loaded_with_its_files(tmp_path):
    model = linear()
    path = ait.save(tuned(model, X, Matmul(MatmulConfig(level=2))), "m")
    for folder in ("cache", "checkpoints/m"):
        shutil.rmtree(tmp_path / folder)
    loaded = ait.load(linear(), path)
    torch.testing.assert_close(loaded(X), model(X))
    backend = Matmul.loaded
    assert served(loaded) == (1, 0) and backend.steps == [("deployed", torch.device("cpu"), "built")]
    assert backend.values == VALUES and backend.describe() == "Matmul(level=2)"
    assert backend.notes.path.is_relative_to(tmp_path / "checkpoints/m") and backend.notes.path.name == "notes.txt"


def test_the_base_calls_the_subclasss_methods(tmp_path):
    model = linear()
    backend = Matmul().build(model, None, [], "cpu", tmp_path)
    backend.deactivate()
    assert backend.weight is None
    backend.activate()
    torch.testing.assert_close(backend.infer(X), model(X))


def test_its_plan_is_cached_for_as_long_as_its_key_holds():
    class Versioned(Matmul):
        def key(self):
            return self.versions["compiler"]

    model, Versioned.versions = linear(), {"compiler": "1"}
    assert [graphs(tuned(model, X, Versioned()))[0].cached for _ in range(2)] == [False, True]
    Versioned.versions["compiler"] = "2"
    assert not graphs(tuned(model, X, Versioned()))[0].cached


def test_one_that_is_not_jit_is_skipped_for_a_hook_that_it_would_miss():
    model = nn.Sequential(linear())
    model[0].register_forward_hook(lambda *_: None)
    fast = ait.Module(model, strategy=ait.FirstWinsStrategy([Matmul()]))
    ait.tune(fast, X)
    assert "would not run the forward hook" in trials(fast)["Matmul()"].reason


def test_what_cannot_be_saved_is_named(tmp_path):
    backend = Matmul()
    backend.values = object()
    with pytest.raises(CheckpointError, match="to_dict returns, a object cannot be saved"):
        ait.save(tuned(linear(), X, backend), "m")
    fast = tuned(linear(), X, Matmul())
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(CheckpointError, match=r"the artifact .*engine does not exist"):
        ait.save(fast, "m")


def test_a_missing_method_is_named_and_other_backends_are_left_alone():
    class Half(Backend):
        def _build(self, module, graph_spec, data, cache_dir):
            return self

    class WithHelper(Snapshot):
        def _build(self):
            return self

    with pytest.raises(TypeError, match="_infer"):
        Half()
    assert WithHelper.__bases__ == (Snapshot,) and not hasattr(WithHelper, "deploy")


def test_an_artifact_stays_inside_its_root(tmp_path):
    (tmp_path / "root").mkdir()
    assert ArtifactPath.from_existing("root/a/b", root="root") == ArtifactPath(tmp_path / "root", "a/b")
    with pytest.raises(ValueError, match="not inside"):
        ArtifactPath.from_existing("root/../other", root="root")
    for path in ("../other", "/other"):
        with pytest.raises(ValueError, match="inside the root"):
            ArtifactPath(tmp_path, path)


def test_a_dataclass_of_settings():
    config = MatmulConfig(flags=["fast"])
    assert (MatmulConfig().describe(), config.describe()) == ("", "flags=['fast']")
    assert config.to_dict() == {"level": 1, "flags": ["fast"]} and MatmulConfig.from_dict(config.to_dict()) == config
    assert MatmulConfig().key() != config.key() == MatmulConfig(flags=["fast"]).key()
    with pytest.raises(ValueError, match="Did you mean 'level'"):
        MatmulConfig.from_dict({"levle": 1})


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("TorchEager", "autocast_enabled", True),
        ("TorchInductorJit", "mode", "max-autotune"),
        ("TorchInductorAot", "freezing", True),
        ("ONNXRuntime", "opset_version", 18),
        ("TorchAO", "quantization", "int8wo"),
        ("TensorRT", "workspace_size", 1024),
        ("TorchTensorRTJit", "fullgraph", True),
        ("TorchTensorRTAot", "pickle_protocol", 4),
    ],
)
def test_every_built_in_config_is_one(name, setting, value):
    cls = getattr(backends, f"{name}BackendConfig")
    config = cls(**{setting: value})
    assert isinstance(config, BackendConfig) and config.describe() == f"{setting}={value}"
    assert cls().key() != config.key() == cls.from_dict(config.to_dict()).key()
    with pytest.raises(AttributeError):
        config.mistyped = 1


def test_a_built_in_backend_serves_after_it_is_deactivated_and_activated():
    class Cycled(TorchEagerBackend):
        def build(self, *arguments):
            built = super().build(*arguments)
            built.deactivate()
            built.activate()
            return built

    model, x = mlp(), torch.randn(2, 8)
    fast = tuned(model, x, Cycled())
    assert torch.equal(fast(x), model(x)) and served(fast) == (1, 0)


def test_an_override_that_a_built_in_backend_would_ignore_is_named(warned):
    class Counting(TorchEagerBackend):
        def _infer(self, x):
            return x

    assert warned() == "TorchEagerBackend does not call Counting._infer. Override infer instead."


def test_a_backend_may_have_a_device_property_of_its_own():
    class Placed(Backend):
        device = property(lambda self: self._device)

        def _build(self, module, graph_spec, data, cache_dir):
            self.module = module.to(self.device)
            return self

        def _infer(self, x):
            return self.module(x)

        def describe(self):
            return "Placed"

    model, x = mlp(), torch.randn(2, 8)
    fast = tuned(model, x, Placed())
    assert torch.equal(fast(x), model(x)) and served(fast) == (1, 0)
