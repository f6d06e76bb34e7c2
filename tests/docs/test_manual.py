"""The manual's code runs, and its lists are complete."""

import re

import attrs
import numpy as np
import pytest
import soundfile
from PIL import Image

import aitune.torch as ait
from aitune.plugin import Trial, plugin_manager
from aitune.torch import backend
from pretrained_support import save_model
from support import ROOT, mlp, run_python, tuned

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TASK_PAGES = {"embeddings.md", "language-models.md", "speech.md", "diffusion.md", "vision.md", "pipelines.md"}
# The libraries take a folder of this name before the Hub's model.
SMALL_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "embedder",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker",
    "dslim/bert-base-NER": "tagger",
    "facebook/bart-large-mnli": "entailment",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "chat",
    "openai/whisper-tiny": "speech",
    "facebook/wav2vec2-base-960h": "ctc",
    "microsoft/resnet-50": "vision",
    "facebook/detr-resnet-50": "detector",
    "stabilityai/stable-diffusion-xl-base-1.0": "painter",
}


def script_of(page):
    """The page with all but its runnable Python blanked, so that a traceback has the page's line numbers."""
    lines, before, fence = [], "", None
    for line in page.splitlines():
        opening = re.fullmatch(r"(\s*)```\s*(\w*).*", line)
        if opening and fence is None:
            runs = opening[2] in ("python", "py") and not re.fullmatch(r"<!-- not run: \S.* -->", before.strip())
            fence = (len(opening[1]), runs)
        elif opening:
            fence = None
        lines.append(line[fence[0] :] if fence and fence[1] and not opening else "")
        before = line
    return "\n".join(lines)


def test_only_a_marked_block_is_skipped():
    page = "```python\na\n```\n<!-- not run: GPU -->\n```python\nb\n```\n```bash\nc\n```\n- x\n  ```python\n  d\n  ```"
    assert script_of(page).split("\n") == ["", "a", *[""] * 10, "d", ""]
    assert "b" in script_of(page.replace("GPU ", ""))


def write_the_readers_files(folder, script):
    for name, model in SMALL_MODELS.items():
        if name in script:
            save_model(model, folder / "model").rename(parent_made(folder / name))
    (folder / "sentences.txt").write_text("a cat.\nthe river rose in the night.\nrain\ntwo ships left at dawn.\n")
    random = np.random.default_rng(0)
    for number, (height, width) in enumerate([(40, 60), (70, 40), (30, 70)]):
        picture = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        picture.save(parent_made(folder / "pictures" / f"{number}.jpg"))
        soundfile.write(parent_made(folder / "clips" / f"{number}.wav"), random.normal(0, 0.1, 200 * height), 16000)


def parent_made(path):
    path.parent.mkdir(exist_ok=True)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p.read_text()).strip()], ids=lambda page: page.name)
def test_the_pages_code_runs(page, tmp_path):
    script = tmp_path / page.name
    script.write_text(script_of(page.read_text()))
    write_the_readers_files(tmp_path, script.read_text())
    # One page runs as written. On the others, eager stands in for the default candidates, and no timing decides.
    run_python(
        f"""
        import runpy, sys
        import aitune.torch as ait

        if {page.name != "index.md"}:
            ait.TuneStrategy.backends = [ait.backend.TorchEagerBackend()]
            ait.TuneStrategy._validates_performance = False
        optimize, tuned = ait.optimize, []
        ait.optimize = lambda *args, **kwargs: tuned.append(optimize(*args, **kwargs)) or tuned[-1]

        runpy.run_path(sys.argv[1], run_name="__main__")

        if {page.name in TASK_PAGES}:
            stats = [ait.stats(obj) for obj in tuned]
            assert stats and all(counts["tuned"] and not counts["fallback"] for counts in stats), stats
        """,
        script,
    )


def test_no_example_turns_a_check_off():
    assert not [page.name for page in PAGES if re.search(r"\)\.enable_\w+\(False", page.read_text())]


def unmentioned(page, names):
    text = (ROOT / "docs" / page).read_text()
    return sorted(name for name in names if not re.search(rf"\b{name}\b", text))


def test_every_environment_variable_is_documented():
    sources = "".join(path.read_text() for path in ROOT.glob("aitune-*/src/**/*.py"))
    variables = set(re.findall(r'"(AITUNE_[A-Z_]+)"', sources))
    assert "AITUNE_CACHE_DIR" in variables and not unmentioned("observability.md", variables)


def test_every_field_of_the_telemetry_is_documented():
    run = ait.get_report(tuned(mlp(), [[0.0] * 8])).to_dict()
    module = run["modules"][0]
    assert not unmentioned("observability.md", [*run, *module, *module["graphs"][0], *Trial("", "failed").to_dict()])


def test_every_hook_setting_and_public_name_is_documented():
    def settings(cls):
        return [field.name.lstrip("_") for field in attrs.fields(cls)]

    assert not unmentioned("plugins.md", vars(plugin_manager().hook))
    assert not unmentioned("reference.md", [*ait.__all__, *settings(type(ait.config))])
    assert not unmentioned("just-in-time.md", settings(type(ait.jit_config)))
    for name in ("TorchEager", "TorchInductorJit", "TorchInductorAot", "ONNXRuntime", "TorchAO", "TensorRT"):
        assert not unmentioned("backends.md", settings(getattr(backend, f"{name}BackendConfig")))
