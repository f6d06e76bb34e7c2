import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import aitune
import aitune.torch as ait
from aitune._builtin.cli import main
from aitune.plugin import CudaGraphs, Precision, Transformed
from aitune.torch.backend import TorchEagerBackend, TorchInductorAotBackend, TorchInductorJitBackend
from support import Snapshot, forced, mlp, run_python, served, small_bert, tokens, tuned


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
        self.head.weight, self.loose = self.embed.weight, torch.randn(10)
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, ids):
        return self.head(self.embed(ids) + self.shift) + self.loose


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_hidden_tensors_and_the_mode_come_back(device):
    model, ids = Tied().eval(), torch.arange(6)
    fast = tuned(model, ids)
    path = ait.save(fast, "tied")
    with torch.device(device):
        fresh = Tied()
    loaded = ait.load(fresh, path)
    assert torch.equal(loaded(ids), model(ids)) and served(loaded) == (1, 0)
    assert loaded.head.weight is loaded.embed.weight and not loaded.training
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert ait.get_report(loaded).to_dict() == ait.get_report(fast).to_dict()


def test_a_loaded_model_can_be_saved_again(saved):
    path = ait.save(ait.load(ait.Module(mlp()), saved.path), saved.path)
    loaded = ait.load(mlp(), path)
    assert torch.equal(loaded(saved.x), saved.model(saved.x)) and served(loaded) == (1, 0)


def test_the_folder_is_reused_and_repaired(saved):
    shard = next(saved.folder.rglob("*.safetensors"))
    inode = shard.stat().st_ino
    assert saved.loads() and shard.stat().st_ino == inode
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\2\3\4")
    assert saved.loads()


def test_a_newer_archive_over_an_older_ones_folder(saved, save_as):
    newer = save_as("elsewhere/m.ait")
    for name in ("path", "sums"):
        setattr(newer, name, Path(shutil.copy(getattr(newer, name), getattr(saved, name))))
    assert newer.loads() and len(os.listdir(saved.folder)) == 1


def test_a_read_only_folder(saved, monkeypatch):
    shutil.rmtree(saved.folder)

    def refusing(mkdir):  # permissions do not stop root, who runs CI
        def refuse(path, *args, **kwargs):
            if Path(path).is_relative_to(saved.path.parent):
                raise OSError(errno.EROFS, "Read-only file system")
            mkdir(path, *args, **kwargs)

        return refuse

    for owner in (os, Path):  # Python 3.10's pathlib keeps its own reference to the function
        monkeypatch.setattr(owner, "mkdir", refusing(owner.mkdir))
    assert saved.loads() and not saved.folder.exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_four_processes_load_at_once(saved):
    for _ in range(5):
        shutil.rmtree(saved.folder)
        (gate, release), children = os.pipe(), []
        for _ in range(4):
            if (child := os.fork()) == 0:
                status = 1
                try:
                    os.read(gate, 1)
                    status = 0 if saved.loads() else 2
                finally:
                    os._exit(status)
            children.append(child)
        os.write(release, b"1234")
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4 and len(os.listdir(saved.folder)) == 1


def test_a_plugin_saves_and_loads_a_backend_through_the_hooks(register):
    class Serialiser:
        @aitune.hookimpl
        def aitune_save_backend(self, backend, folder):
            (folder / "name.txt").write_text(backend.name)
            return {"suffix": ", loaded"}

        @aitune.hookimpl
        def aitune_load_backend(self, state, folder, module, graph_spec, device):
            name = (folder / "name.txt").read_text() + state["suffix"]
            self.loaded = Snapshot(name=name).build(module, graph_spec, [], device, folder)
            return self.loaded

    plugin, model, x = register(Serialiser()), mlp(), torch.randn(2, 8)
    loaded = ait.load(mlp(), ait.save(tuned(model, x, Snapshot(name="Mine")), "m"))
    assert torch.equal(loaded(x), model(x)) and served(loaded) == (1, 0) and plugin.loaded.name == "Mine, loaded"


PIPELINE = """
class Pipeline:
    def __init__(self):
        self.first, self.second, self.third = mlp(), mlp(4), mlp(4)

    def __call__(self, x):
        return self.third(self.second(self.second(self.first(x)[None])[0]) + self.first(x[None])[0])
"""


def copied_alone(path):
    """The two files that a target host needs, in another folder."""
    Path("target").mkdir()
    for file in (path, path.with_name(f"{path.stem}_sha256_sums.txt")):
        shutil.copy(file, "target")
    shutil.rmtree(path.parent)
    shutil.rmtree(ait.config.cache_dir)
    return Path("target", path.name).absolute()


@pytest.mark.slow
def test_part_of_a_pipeline_in_a_new_process():
    names = {"mlp": mlp}
    exec(PIPELINE, names)
    pipeline, x = names["Pipeline"](), torch.randn(3, 8)
    torch.save((x, pipeline(x)), "answer.pt")
    for name in ("first", "second"):
        setattr(pipeline, name, ait.Module(getattr(pipeline, name), name, forced(TorchEagerBackend())))
    assert len(list(ait.tune(pipeline, x).graphs())) == 4
    check = """
torch.set_grad_enabled(False)
pipeline, (x, expected) = ait.load(Pipeline(), sys.argv[1]), torch.load("answer.pt")
assert torch.equal(pipeline(x), expected) and served(pipeline) == (4, 0) and not isinstance(pipeline.third, ait.Module)
"""
    run_python("from support import *" + PIPELINE + check, copied_alone(ait.save(pipeline, "pipeline")))


def replayed(backend):
    return CudaGraphs(Transformed(backend, [Precision(torch.float16)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        pytest.param(TorchInductorAotBackend(freezing=True, rewrites=True), "cpu", id="aot"),
        pytest.param(replayed(TorchInductorAotBackend(freezing=True, rewrites=True)), "cuda", marks=pytest.mark.gpu),
        pytest.param(replayed(TorchEagerBackend()), "cuda", marks=pytest.mark.gpu),
    ],
)
def test_ahead_of_time_code_runs_in_a_new_process_with_no_compiler(backend, device):
    model = small_bert().to(device)
    data = [{key: value[0].to(device) for key, value in tokens(1, length).items()} for length in (5, 9, 12)]
    calls = [{key: value.to(device) for key, value in tokens(*shape).items()} for shape in ((2, 9), (5, 7), (1, 30))]
    torch.save([(call, model(**call).last_hidden_state) for call in calls], "answers.pt")
    path = copied_alone(ait.save(tuned(model, data, backend), "bert"))
    code = """
        from support import *
        with torch.device("meta"):
            fresh = small_bert()
        sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and started.append(arguments[1]))
        started, replays, replay = [], [], torch.cuda.CUDAGraph.replay
        torch.cuda.CUDAGraph.replay = lambda self: replays.append(replay(self))
        loaded = ait.load(fresh, sys.argv[1])
        for call, expected in torch.load("answers.pt"):
            torch.testing.assert_close(loaded(**call).last_hidden_state, expected, atol=2e-2, rtol=2e-2)
        assert served(loaded) == (3, 0) and not started, (ait.stats(loaded), started)
        assert len(replays) >= 3 * expected.is_cuda
    """
    run_python(code, path, env={"PATH": "", "CXX": "absent"})


@pytest.mark.slow
def test_torch_compile_is_done_by_the_time_the_load_returns():
    model, x = mlp(), torch.randn(3, 8)
    loaded = ait.load(mlp(), ait.save(tuned(model, x, TorchInductorJitBackend()), "m"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (x, x[:1], x.repeat(3, 1)):
            torch.testing.assert_close(loaded(rows), model(rows))
    assert served(loaded) == (3, 0)


def test_format_1_still_opens(tmp_path):
    path = shutil.copy(Path(__file__).with_name("format_1.ait"), tmp_path)
    loaded = ait.load(Tied(), path)
    weight = torch.arange(40.0).reshape(10, 4) / 8
    ids = torch.tensor([3, 0, 9])
    assert torch.equal(loaded(ids), (weight[ids] + 0.5) @ weight.T + torch.arange(10.0)) and served(loaded) == (1, 0)
    assert loaded.head.weight is loaded.embed.weight and "TorchEagerBackend" in str(ait.get_report(loaded))


def test_the_command_shows_and_verifies(saved, capsys):
    assert not main(["show", str(saved.path)]) and not main(["verify", "m.ait"]) and not main(["info"])
    shown = capsys.readouterr().out
    for wanted in ("format 1", "batch 2: TorchEagerBackend", "its sums file agrees", "TorchEagerBackend: ready"):
        assert wanted in shown
    os.truncate(saved.path, 100)
    assert main(["verify", str(saved.path)]) == 1 and "truncated" in capsys.readouterr().err
