import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import aitune.torch as ait
from aitune.errors import CheckpointError
from support import Snapshot, mlp, tuned


def test_a_bare_name_gives_three_parts_that_sha256sum_accepts(saved):
    assert sorted(os.listdir("checkpoints")) == ["m", "m.ait", "m_sha256_sums.txt"]
    subprocess.run(["sha256sum", "-c", saved.sums.name], cwd="checkpoints", check=True)
    assert all(name.endswith((".json", ".safetensors")) for name in saved.members)


def test_paths_follow_the_storage_unless_absolute(saved, tmp_path):
    storage = ait.LocalTorchStorage("store")
    assert ait.save(saved.fast, "a/b", storage) == tmp_path / "store/a/b.ait"
    assert ait.save(saved.fast, tmp_path / "c.ait", storage) == tmp_path / "c.ait"
    assert torch.equal(ait.load(mlp(), "a/b.ait", storage)(saved.x), saved.model(saved.x))


def test_the_users_files_in_the_folder_survive(save_as):
    mine = [Path("checkpoints/mine", name) for name in ("notes.txt", "manifest.json", "weights/00000.safetensors")]
    mine[-1].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    save_as("mine.ait")
    assert save_as("mine.ait").loads() and [path.read_text() for path in mine] == ["mine"] * 3
    assert len(list(Path("checkpoints/mine").glob("ait-*"))) == 1


def test_names_with_dots_share_nothing(save_as):
    first, second = save_as("m.v1.ait"), save_as("m.v2.ait")
    assert len(os.listdir("checkpoints")) == 6 and first.loads() and second.loads()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_of_a_save_leaves_a_whole_checkpoint(saved):
    newer = tuned(mlp(), saved.x)
    answers, seen = {"old": saved.model(saved.x), "new": newer(saved.x)}, []
    for fatal in range(1000):
        ait.save(saved.fast, saved.path)
        if (child := os.fork()) == 0:
            import sys

            steps = iter(range(fatal, -1, -1))
            changes = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "open")
            sys.addaudithook(
                lambda event, _, s=steps, c=changes: event in c and not next(s) and os.kill(os.getpid(), 9)
            )
            try:
                ait.save(newer, saved.path)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        answer = ait.load(mlp(), saved.path)(saved.x)
        seen += [name for name, expected in answers.items() if torch.equal(answer, expected)] or ["neither"]
        if os.waitstatus_to_exitcode(status) != -signal.SIGKILL:
            break
    assert seen == sorted(seen, reverse=True) and set(seen) == {"old", "new"} and len(seen) > 10


def test_a_backend_that_cannot_be_saved_says_so_and_the_old_checkpoint_stays(saved):
    with pytest.raises(CheckpointError, match="Snapshot lacks save_state"):
        ait.save(tuned(mlp(), saved.x, Snapshot()), saved.path)
    assert saved.loads() and len(os.listdir(saved.folder)) == 1


def test_a_model_without_a_wrapper_is_refused():
    with pytest.raises((TypeError, ValueError), match=r"ait\.Module|wrap"):
        ait.save(mlp(), "m.ait")
    assert not Path("checkpoints").exists()
