import pytest
import torch
from generators import build, prompts

import aitune.torch as ait
from quality_support import Offers, within
from support import served

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_decode_step_is_judged_on_whole_answers(name, register):
    register(Offers(2, 10))
    model, eager = build(name), build(name)
    ids = prompts(model, *[6] * 80)["input_ids"]
    fast, quality = within(
        ait.Quality("agreement", 0.5),
        model,
        ids[:48],
        inference_function=lambda batch: model.generate(batch, max_new_tokens=8, min_new_tokens=8),
        batch_sizes=[4],
    )
    assert [trial.status for trial in quality.trials] == ["slower", "inaccurate", "selected"]
    ait.save(fast, "model.ait")
    ait.config.audit_every = 1
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    expected = eager.generate(ids[48:], **options)
    for tuned in (fast, ait.load(build(name), "model.ait")):
        for _ in range(3):
            answer = tuned.generate(ids[48:], **options)
        assert (answer.sequences == expected.sequences).all(1).float().mean() > 0.5
        assert not torch.allclose(answer.logits[1], expected.logits[1], atol=1e-3)
        assert served(tuned)[1] == 0
