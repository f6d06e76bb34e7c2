"""Results such as `ModelOutput`, which are rebuilt on every call."""

import dataclasses
import pickle

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from aitune._spec.tree import builder, flatten


@dataclasses.dataclass
class WithTotal(ModelOutput):
    scores: torch.Tensor | None = None

    def __post_init__(self):
        super().__post_init__()
        self.total = self.scores.sum()


def pooled():
    return BaseModelOutputWithPooling(torch.randn(2), hidden_states=(torch.randn(3), torch.randn(4)))


@pytest.mark.parametrize("make", [pooled, lambda: WithTotal(torch.randn(3))])
def test_each_result_is_what_its_constructor_would_give(make):
    build, wanted = builder(flatten(make())[1]), [make() for _ in range(3)]
    for result, expected in zip([build(flatten(one)[0]) for one in wanted], wanted, strict=True):
        assert type(result) is type(expected)
        assert list(result) == list(expected)
        torch.testing.assert_close(vars(result), vars(expected))
        torch.testing.assert_close(pickle.loads(pickle.dumps(result)).to_tuple(), expected.to_tuple())


def test_torch_compile_follows_a_builder_that_has_been_used():
    leaves, tree = flatten(pooled())
    build = builder(tree)
    build(leaves)
    result = torch.compile(lambda xs: build([2 * x for x in xs]), backend="eager", fullgraph=True)(leaves)
    torch.testing.assert_close(flatten(result)[0], [2 * x for x in leaves])
