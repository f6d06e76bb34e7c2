"""The attention kernel against torch's operator."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

pytest.importorskip("triton")

from aitune_kernels.ops.attention import Tile, attention

pytestmark = pytest.mark.slow

TILE = list(Tile(programs=12, block_l=64, warps=4, stages=2))
BATCH, HEADS, KV_HEADS, FEATURES = 2, 6, 2, 12


@pytest.fixture
def random(device):
    return lambda *shape: torch.randn(*shape, device=device)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize("length", [1, 70, 600], ids=["one entry", "one split", "three splits"])
@pytest.mark.parametrize("masked", [None, "rows", "heads and queries", "additive"])
def test_several_queries_and_each_kind_of_mask(length, masked, random):
    query, mask = random(BATCH, 3, HEADS, FEATURES).transpose(1, 2), None
    key, value = random(BATCH, 2, KV_HEADS, length, FEATURES).unbind(1)
    if masked == "additive":
        mask = random(1, HEADS, 1, length)
    elif masked:
        mask = random(BATCH, *((1, 1) if masked == "rows" else (HEADS, 3)), length) > 0
        mask[..., -1] = True
    expected = scaled_dot_product_attention(query, key, value, mask, scale=0.4, enable_gqa=True)
    (actual,) = attention(query, key, value, mask, None, None, None, None, None, 0.4, TILE)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("length", "place"), [(70, 0), (70, 69), (600, 64), (600, 333)])
@pytest.mark.parametrize("angle_rows", [1, BATCH])
def test_a_rotated_new_entry_stands_in_for_whatever_the_cache_holds_from_there_on(length, place, angle_rows, random):
    query, (cos, sin) = random(BATCH, HEADS, 1, FEATURES), random(2, angle_rows, 1, 1, FEATURES)
    cache, entry = random(2, BATCH, KV_HEADS, length, FEATURES), random(2, BATCH, KV_HEADS, 1, FEATURES)
    cache[..., place:, :] = torch.nan
    places = torch.arange(length, device=query.device)
    mask, here = (places <= place).expand(BATCH, 1, 1, -1), (places == place)[:, None]
    actual = attention(query, *cache, mask, here, *entry, cos, sin, 0.3, TILE)
    new_key = rotated(entry[0], cos, sin)
    key, value = torch.cat([cache[..., :place, :], torch.stack([new_key, entry[1]])], -2)
    expected = scaled_dot_product_attention(rotated(query, cos, sin), key, value, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(actual, [expected, new_key], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [5, 600])
def test_a_query_that_sees_nothing_gives_zeros_as_in_torch(length, random):
    query, cache = random(1, 2, 1, FEATURES), random(1, 2, length, FEATURES)
    mask = torch.zeros(1, 1, 1, length, dtype=torch.bool, device=query.device)
    (actual,) = attention(query, cache, cache, mask, None, None, None, None, None, 1.0, TILE)
    assert torch.equal(actual, torch.zeros_like(query))


@pytest.mark.parametrize("layer", [0, 2])
def test_one_layers_part_of_all_layers_caches(layer, random):
    query, (key, value) = random(BATCH, HEADS, 1, FEATURES), random(2, BATCH, 3, KV_HEADS, 300, FEATURES)
    number = torch.tensor([layer], device=query.device)
    (actual,) = attention(query, key, value, None, None, None, None, None, None, 0.4, TILE, number)
    expected = scaled_dot_product_attention(query, key[:, layer], value[:, layer], scale=0.4, enable_gqa=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
