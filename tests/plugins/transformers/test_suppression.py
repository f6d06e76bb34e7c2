import pytest
import torch
import transformers as hf

from aitune_transformers.suppression import merge_suppressions

FORBIDDING = [
    hf.MinLengthLogitsProcessor(4, 1),
    hf.MinNewTokensLengthLogitsProcessor(2, 4, [2, 3]),
    hf.SuppressTokensAtBeginLogitsProcessor([4, 5], begin_index=3),
    hf.SuppressTokensLogitsProcessor([6]),
]


@pytest.mark.parametrize(
    "processors",
    [
        *([processor] for processor in FORBIDDING),
        FORBIDDING,
        [*FORBIDDING[:2], hf.TopKLogitsWarper(3), *FORBIDDING[2:], hf.RepetitionPenaltyLogitsProcessor(1.5)],
    ],
)
def test_scores_are_those_of_transformers_at_every_length(processors):
    merged = merge_suppressions(processors)
    for length in range(1, 9):
        ids, scores = torch.randint(8, (3, length)), torch.randn(3, 8)
        assert torch.equal(merged(ids, scores.clone()), hf.LogitsProcessorList(processors)(ids, scores))


def test_a_mask_is_built_only_when_a_processor_starts_or_stops(monkeypatch):
    lengths, original = [], hf.SuppressTokensLogitsProcessor.__call__

    def counted(self, input_ids, scores):
        lengths.append(input_ids.shape[1])
        return original(self, input_ids, scores)

    monkeypatch.setattr(hf.SuppressTokensLogitsProcessor, "__call__", counted)
    merged = merge_suppressions(FORBIDDING)
    for length in range(2, 20):
        merged(torch.zeros(1, length, dtype=torch.long), torch.randn(1, 8))
    assert lengths == [2, 3, 4, 6]
