"""KV caches in the arguments and results of ordinary tuned modules."""

import pytest
import torch
import transformers as hf
from generators import build, prompts

import aitune.torch as ait
from aitune.plugin import Transformed
from aitune_transformers.step import CACHE
from support import ExportedProgram, Snapshot, graphs, served, tuned

pytestmark = pytest.mark.slow


def filled(x, cls=hf.DynamicCache):
    cache = cls()
    cache.update(x, 2 * x, 0)
    return cache


class Reader(torch.nn.Module):
    def forward(self, x, cache):
        return x * cache.layers[0].values.sum(2, keepdim=True)


@pytest.mark.parametrize("backend", [Snapshot(), ExportedProgram()], ids=["copied", "exported"])
def test_a_cache_is_an_input_and_never_a_constant(backend):
    class OwnCache(hf.DynamicCache):
        pass

    reader = Reader().eval()
    data = torch.randn(2, 2, 3, 4)
    fast = tuned(reader, data, backend, inference_function=lambda x: reader(x, filled(x, OwnCache)))
    other = filled(torch.randn_like(data), OwnCache)
    torch.testing.assert_close(fast(data, other), reader(data, other))
    assert served(fast) == (1, 0)


@torch.no_grad()
@pytest.mark.parametrize("backend", [Snapshot(), ExportedProgram()], ids=["copied", "exported"])
def test_a_returned_cache_can_be_continued_from(backend):
    model = build("llama")
    fast = tuned(model, {**prompts(model, 5, 7), "position_ids": torch.arange(7).repeat(2, 1)}, backend)
    batch = {**prompts(model, 7, 7), "position_ids": torch.arange(7).repeat(2, 1)}
    token = torch.tensor([[5], [6]])
    expected, actual = (m(token, **{CACHE: m(**batch)[CACHE]}).logits for m in (model, fast))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert served(fast) == (1, 1)


@torch.no_grad()
def test_torch_compile_follows_a_cache_and_the_fused_attention_in_one_graph():
    operators = []

    class Traced(Snapshot):
        def build(self, module, *rest):
            self.module = torch.compile(
                module, fullgraph=True, backend=lambda graph, _: operators.append(graph) or graph
            )
            return self

    model = build("llama", num_hidden_layers=1)
    one = prompts(model, 5)
    fast = tuned(model, one, Transformed(Traced(), []), batch_sizes=[1])
    assert len([graph for graph in graphs(fast) if graph.selected]) == 2
    assert {"scaled_dot_product_attention" in graph.code for graph in operators} == {True, False}


@pytest.mark.parametrize("static", [False, True])
def test_every_run_of_a_recorded_call_gets_the_cache_as_it_was(static):
    config, lengths = hf.LlamaConfig(num_hidden_layers=1), []

    class Writer(torch.nn.Module):
        def forward(self, x, cache):
            lengths.append(int(cache.get_seq_length()))
            return cache.update(x, x, 0)[0].sum(2)

    def call(x):
        return fast(x, filled(x, (lambda: hf.StaticCache(config, 16)) if static else hf.DynamicCache))

    fast = ait.Module(Writer().eval())
    ait.tune(call, torch.randn(2, 2, 3, 4))
    assert set(lengths) == {3} and graphs(fast)[0].reason == "it changes its arguments in place."
    cache = filled(torch.randn(2, 2, 3, 4))
    fast(torch.randn(2, 2, 3, 4), cache)
    assert cache.get_seq_length() == 6


@torch.no_grad()
def test_a_loop_of_the_users_own_gives_the_same_tokens():
    model = build("llama")

    def loop(model, input_ids):
        cache, tokens = hf.DynamicCache(), [input_ids]
        for _ in range(4):
            tokens.append(model(tokens[-1], **{CACHE: cache}).logits[:, -1:].argmax(-1))
        return torch.cat(tokens, 1)

    ids = prompts(model, 5, 5)["input_ids"]
    expected = loop(model, ids)
    fast = tuned(model, ids, Snapshot(), inference_function=lambda ids: loop(model, ids))
    assert torch.equal(loop(fast, ids), expected) and served(fast)[0] > 0
