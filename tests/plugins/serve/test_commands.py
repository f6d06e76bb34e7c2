"""`aitune tune`, `ait.from_checkpoint`, `aitune export`, and the commands of plugins."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import aitune
import aitune.torch as ait
from aitune._builtin.cli import main
from aitune._builtin.pretrained.tasks import find_task
from aitune._checkpoint.archive import write_archive
from aitune.errors import CheckpointError
from aitune.torch.backend import ONNXRuntimeBackend
from pretrained_support import aitune_tune, bert, served_here
from quality_support import Offers, quantizations_of
from support import ROOT, mlp, served, small_bert, tokens, tuned

TEXTS = ["a cat", "the quick brown fox jumps", "z"]


def test_a_plugin_adds_a_command_and_a_broken_one_costs_only_its_own(register, capsys, warned, monkeypatch):
    class Greeter:
        @aitune.hookimpl
        def aitune_add_commands(self, commands):
            greet = commands.add_parser("greet")
            greet.add_argument("name")
            greet.set_defaults(run=lambda options: print("Hello", options.name) or 7)

    class Broken:
        @aitune.hookimpl
        def aitune_add_commands(self, commands):
            raise KeyError("no commands today")

    monkeypatch.setattr("aitune._base.plugins.broken", {})
    register(Broken())
    register(Greeter())
    assert main(["greet", "you"]) == 7 and capsys.readouterr().out == "Hello you\n"
    assert "no commands today" in warned()


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("embedder", "feature-extraction"),
        ("reranker", "text-ranking"),
        ("classifier", "text-classification"),
        ("tagger", "token-classification"),
        ("filler", "fill-mask"),
        ("chat", "text-generation"),
        ("vision", "image-classification"),
        ("audio", "audio-classification"),
        ("painter", "text-to-image"),
    ],
)
def test_the_task_is_found_from_the_model(folder_of, name, task):
    assert find_task(str(folder_of(name))) == task


@pytest.mark.slow
def test_a_checkpoint_needs_nothing_else(folder_of, capsys, tmp_path):
    from sentence_transformers import SentenceTransformer

    shutil.copytree(folder_of("embedder"), "model")
    expected = SentenceTransformer("model", device="cpu").encode(TEXTS)
    Path("texts.csv").write_text("id;Review\n1;good\n2;far too long for me\n")
    assert aitune_tune("model", "--data", "texts.csv", "--column", "review", "--output", "out/m.ait") == 0
    assert "Read 2 samples" in capsys.readouterr().out
    assert sorted(path.name for path in Path("out").iterdir()) == ["m.ait", "m_sha256_sums.txt"]
    shutil.rmtree("model")
    model = ait.from_checkpoint("out/m.ait")
    np.testing.assert_allclose(model.encode(TEXTS), expected, atol=1e-5)
    assert isinstance(model, SentenceTransformer) and served(model)[0] > 0
    assert zipfile.ZipFile("out/m.ait").getinfo("pretrained/model.safetensors").file_size < 100  # stored only once
    assert main(["verify", "out/m.ait"]) == 0
    by_hand = ait.load(SentenceTransformer(str(folder_of("embedder")), device="cpu"), tmp_path / "out/m.ait")
    np.testing.assert_allclose(by_hand.encode(TEXTS), expected, atol=1e-5)


def test_a_quality_budget_is_judged_on_the_data_and_goes_into_the_checkpoint(folder_of, register):
    from sentence_transformers import SentenceTransformer

    Path("texts.txt").write_text("\n".join(f"{a} {b} {c}" for a in TEXTS for b in "abcd" for c in TEXTS))
    register(Offers(6))
    with quantizations_of("quality_support"):
        assert (
            aitune_tune(folder_of("embedder"), "--data", "texts.txt", "--quality", "cosine=0.99", "--output", "m.ait")
            == 0
        )
    model, eager = ait.from_checkpoint("m.ait"), SentenceTransformer(str(folder_of("embedder")), device="cpu")
    quality = ait.get_report(model).quality
    assert (quality.candidate, quality.samples) == ("int6", 27)
    assert eager.similarity_pairwise(model.encode(TEXTS), eager.encode(TEXTS)).mean() > 0.99
    assert not np.allclose(model.encode(TEXTS), eager.encode(TEXTS), atol=1e-6) and served(model)[1] == 0


def test_remote_code_runs_only_when_told_and_never_from_a_checkpoint(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, ran = tmp_path / "custom", tmp_path / "ran"
    bert(folder, "ForSequenceClassification")
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    own = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": own}
    (folder / "config.json").write_text(json.dumps(config))
    assert aitune_tune(folder, "--output", "m.ait") == 1
    assert "--trust-remote-code" in capsys.readouterr().err and not ran.exists()
    assert aitune_tune(folder, "--output", "m.ait", "--trust-remote-code") == 0
    shown = capsys.readouterr().out
    assert ran.exists() and "built-in samples" in shown and "use ait.load" in shown
    with pytest.raises(CheckpointError, match="holds no model configuration"):
        ait.from_checkpoint("m.ait")


@pytest.mark.parametrize(
    ("name", "member", "edit", "named"),
    [
        ("embedder", "modules.json", lambda modules: [{**modules[0], "type": "this.s"}], "the class this.s"),
        ("embedder", "config.json", lambda config: {**config, "attn_implementation": "a/b"}, "the kernel a/b"),
        ("embedder", "own.py", lambda _: 0, "the file own.py"),
        ("painter", "model_index.json", lambda index: {**index, "vae": ["this", "s"]}, "the class this.s"),
        ("painter", "model_index.json", lambda index: {**index, "_class_name": ["a", "B"]}, "the class diffusers"),
    ],
)
def test_a_checkpoint_that_names_other_code_is_refused(checkpoint_of, name, member, edit, named):
    zipfile.ZipFile(checkpoint_of(name)).extractall("contents")
    manifest, file = Path("contents/manifest.json"), Path("contents/pretrained", member)
    fields = json.loads(manifest.read_text())
    manifest.unlink()
    file.write_text(json.dumps(edit(json.loads(file.read_text()) if file.exists() else None)))
    write_archive(Path("edited.ait"), Path("contents"), fields)
    with pytest.raises(CheckpointError, match=f"needs {named}"):
        ait.from_checkpoint("edited.ait")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "missing.txt"], "no file or folder missing.txt"),
        (["--data", "."], "is a folder, and this model takes text"),
        (["--column", "text"], "--column names a column"),
        (["--device", "abacus"], "is not a device"),
        (["--time-budget", "0"], "must be positive"),
        (["--quality", "cosine"], "a metric and a number"),
        (["--quality", "agreement=99"], "below 1"),
        (["--quality", "accuracy=0.9"], "agreement"),
        (["--quality", "agreement=0.9"], "with --data"),
        (["--task", "image-classification"], "cannot be loaded for image-classification"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(folder_of, capsys, arguments, cause):
    assert aitune_tune(folder_of("classifier"), "--output", "m.ait", *arguments) == 1
    assert cause in capsys.readouterr().err and not Path("m.ait").exists()


def test_a_folder_without_a_model(capsys):
    assert aitune_tune(".", "--output", "m.ait") == 1 and "config.json" in capsys.readouterr().err


@pytest.mark.slow
def test_an_export_runs_without_aitune(capsys):
    import onnxruntime

    model, x = mlp(), torch.randn(3, 8)
    path = ait.save(tuned(model, torch.randn(2, 8), ONNXRuntimeBackend()), "m.ait")
    assert main(["export", str(path), "out"]) == 0
    (described,) = json.loads(Path("out/description.json").read_text())["models"]
    assert described["inputs"] == [{"name": "input", "dtype": "float32", "shape": ["batch", 8], "device": "cpu"}]
    session = onnxruntime.InferenceSession(Path("out", described["folder"], "model.onnx"))
    np.testing.assert_allclose(session.run(None, {"input_0": x.numpy()})[0], model(x).detach(), atol=1e-5)
    assert main(["export", str(path), "out"]) == 1 and "no empty folder" in capsys.readouterr().err


@pytest.mark.slow
def test_the_commands_read_a_checkpoint_whose_classes_they_have_not_imported():
    path = ait.save(tuned(small_bert(), tokens(2, 6), ONNXRuntimeBackend()), "m.ait")
    for arguments in (["export", path, "out"], ["show", path], ["verify", path]):
        subprocess.run([sys.executable, "-m", "aitune", *arguments], check=True)
    (described,) = json.loads(Path("out/description.json").read_text())["models"]
    assert [tensor["name"] for tensor in described["inputs"]] == ["input_ids", "attention_mask"]
    assert [tensor["name"] for tensor in described["outputs"]] == ["last_hidden_state", "pooler_output"]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["good", "so long that it is cut " * 40])
def test_data_of_one_length_is_tuned_for_others_too(folder_of, text):
    Path("data.txt").write_text(f"{text}\n" * 70)
    assert aitune_tune(folder_of("embedder"), "--data", "data.txt", "--output", "m.ait") == 0
    model = ait.from_checkpoint("m.ait")
    model.encode(["of a middling length"])
    assert served(model) == (1, 0)


def test_a_budget_that_tunes_nothing_is_named_by_its_flag_and_the_server_says_so(folder_of, capsys, caplog):
    assert main(["tune", str(folder_of("embedder")), "--output", "m.ait", "--time-budget", "0.001"]) == 0
    assert "It holds no tuned code: run this again with --time-budget" in capsys.readouterr().out
    with served_here(Path("m.ait")):
        assert "No tuned code ran in the warm-up" in caplog.text


def test_a_spreadsheet_is_refused_with_the_way_out(folder_of, capsys):
    Path("book.xlsx").write_bytes(b"PK\x03\x04\xff")
    assert aitune_tune(folder_of("embedder"), "--data", "book.xlsx", "--output", "m.ait") == 1
    assert "Save it as CSV" in capsys.readouterr().err


def test_a_winner_without_files_is_not_exported(capsys):
    assert main(["export", str(ait.save(tuned(mlp(), torch.randn(2, 8)), "m.ait")), "out"]) == 1
    assert "no winner that runs without AITune" in capsys.readouterr().err and not Path("out").exists()


def test_code_that_takes_its_weights_as_inputs_is_not_exported(capsys):
    shutil.copy(ROOT / "tests/released/shared_code.ait", ".")
    assert main(["export", "shared_code.ait", "out"]) == 1 and "is left out" in capsys.readouterr().out
