import runpy

import pytest
import torch

from aitune.plugin import Tolerance
from aitune.torch.backend import TorchInductorAotBackend
from support import ROOT, served, tuned


@pytest.mark.slow
def test_minilm_answers_unseen_lengths_and_batch_sizes_from_tuned_code(capsys):
    example = runpy.run_path(str(ROOT / "examples/quickstart.py"))
    (model, tokenize), sentences = example["minilm"](), example["SENTENCES"]
    if "could not be downloaded" in capsys.readouterr().out:
        pytest.skip("the pretrained weights could not be downloaded")
    dataset = [tokenize(sentences[start : start + 2]) for start in (0, 2, 4)]
    fast = tuned(model, dataset, TorchInductorAotBackend(freezing=True, rewrites=True))
    calls = [*example["UNSEEN"], sentences * 4, [" ".join(sentences * 4)]]
    with torch.no_grad():
        for inputs in map(tokenize, calls * 2):
            Tolerance(1e-4).check(model(**inputs), fast(**inputs))
    assert served(fast) == (2 * len(calls), 0)
