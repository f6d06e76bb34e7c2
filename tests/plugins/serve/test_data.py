"""`--data` as people save it."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from aitune._builtin.pretrained.samples import read_samples
from aitune.errors import TuningError

TEXTS = ["Hello, world", 'She said "né"; twice']
CLEAN = 'id,text\n1,"Hello, world"\n2,"She said ""né""; twice"\n'


def read(name, content, kind="text", *columns):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_samples(kind, Path(name), columns)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("A.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n").replace("text", " Text ")),
        ("a.csv", 'id;text\n1;Hello, world\n2;"She said ""né""; twice"\n'),
        ("a.tsv", 'id\ttext\n1\tHello, world\n2\tShe said "né"; twice'),
        ("a.csv", "Reviews, as of May\n\n" + CLEAN.replace("\n2", "\n\n,\n2") + "Total\n"),
        ("a.csv", 'text\nHello, world\nShe said "né"; twice\n'),
        ("a.txt", '\ufeffHello, world\r\n\r\n  \r\nShe said "né"; twice'),
        ("a.jsonl", '\ufeff{"id": 1, "TEXT": "Hello, world"}\r\n\r\n{"text": null}\n"She said \\"né\\"; twice"\n'),
    ],
)
def test_every_way_to_save_it_gives_the_same_texts(name, content):
    assert read(name, content) == TEXTS


def test_columns_are_chosen_by_name_in_the_order_given():
    assert read("a.csv", "B,a,text\nx,y,z\n", "pair", "A", "b") == [("y", "x")]
    assert read("a.jsonl", '{"passage": "p", "query": "q"}\n["r", "s"]', "pair") == [("q", "p"), ("r", "s")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.csv", "Title\nid;review\n1;good\n", r"has \['id', 'review'\].*--column"),
        ("a.csv", "id,text\n1,Hello, world\n", "line 2: it has 3 cells"),
        ("a.csv", 'id,text\n1,"Hello\n2,world\n', "double quotes"),
        ("a.csv", "id,text\n", "holds no text"),
        ("a.txt", "", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"text": 3}', r"line 1 holds \[3\]"),
        ("a.jsonl", '{"review": "a"}', "review.*--column"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, cause):
    with pytest.raises(TuningError, match=cause):
        read(name, content)


def test_a_folder_of_pictures(tmp_path):
    folder = tmp_path / "pictures"
    (folder / "inner").mkdir(parents=True)
    Image.new("L", (4, 3)).save(folder / "inner/A.PNG")
    Image.new("RGB", (5, 3)).save(folder / "b.jpg")
    for other in ("._b.jpg", "notes.txt"):
        (folder / other).write_text("no picture")
    assert [(p.mode, p.size) for p in read_samples("picture", folder, [])] == [("RGB", (5, 3)), ("RGB", (4, 3))]
    (folder / "c.png").write_text("no picture")
    with pytest.raises(TuningError, match=r"c\.png cannot be read"):
        read_samples("picture", folder, [])
    with pytest.raises(TuningError, match=r"no file of the kinds.*\.wav"):
        read_samples("audio", folder, [])


def test_audio_becomes_mono_at_the_models_rate(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile([0.2, 0.4], (44100, 1)), 44100)
    (clip,) = read_samples("audio", tmp_path, [], 8000)
    assert clip.shape == (8000,) and clip[4000] == pytest.approx(0.3, abs=1e-3)
