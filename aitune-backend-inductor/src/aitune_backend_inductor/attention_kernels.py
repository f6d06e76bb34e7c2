"""Which attention kernels are worth a build, which takes a minute."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from aitune.plugin import GraphSpec, Sample, TensorSpec, capture_cuda_graph
from aitune_backend_inductor.rewrites.graph import arguments, aten, example
from aitune_backend_inductor.torch_private import traced_shape

_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
# The layouts that a kernel asks of its neighbours do not make up for this factor.
_FAR_SLOWER = 1.2
# Compile jobs share the GPU, and can only add time. So the best round counts.
_ROUNDS, _CALLS = 5, 4
_OPERANDS = ("query", "key", "value")
# As models of sound name the unpadded length of each row: `lengths`, `input_length`, `wav_lens`.
_LENGTHS = re.compile(r"len(gth)?s?\b")


def expects_new_lengths(graph: GraphSpec) -> bool:
    """Whether calls will keep bringing new lengths. For each, in each thread, cuDNN compiles its attention again.

    Samples that repeat do not say otherwise, since tuning cuts one batch into many calls. But a denoiser and a decoding
    step do repeat their sizes, and are known by the step's number among their inputs.
    """
    free = _inputs_of_free_length(graph)
    takes_tokens = any(not spec.dtype.is_floating_point and spec.dtype != torch.bool for spec in free)
    vectors = [spec for spec in graph.input_spec.tensors if len(spec.shape) <= 1 and spec not in free]
    takes_a_step = any(not _LENGTHS.search(spec.name) for spec in vectors)
    return takes_tokens or (bool(free) and not takes_a_step)


def takes_a_mask_of_free_length(graph: GraphSpec) -> bool:
    return any(spec.dtype == torch.bool for spec in _inputs_of_free_length(graph))


def lengths_rarely_repeat(graph: GraphSpec, data: list[Sample]) -> bool:
    shapes = {tuple(tensor.shape for tensor in graph.tensors(sample)) for sample in data}
    return any(not axis.per_batch for axis in graph.axes.values()) and 2 * len(shapes) > len(data)


def _inputs_of_free_length(graph: GraphSpec) -> list[TensorSpec]:
    lengths = {name for name, axis in graph.axes.items() if not axis.per_batch}
    return [spec for spec in graph.input_spec.tensors if lengths & set(spec.shape)]


def is_outrun(kernel: str, nodes: Iterable[Node], device: torch.device) -> bool:
    """Whether the other kernel is far faster on the graph's largest attention. False wherever that is not known."""
    calls = [node for node in nodes if node.target is aten.scaled_dot_product_attention.default]
    # A rewrite may drop a mask, and other kernels can then run.
    if device.type != "cuda" or not calls or any(arguments(node)["attn_mask"] is not None for node in calls):
        return False
    with contextlib.suppress(RuntimeError, TypeError), torch.cuda.device(device), torch.inference_mode(False):
        attend = _on_made_up_values(max(calls, key=_work), device)
        times = {name: _milliseconds(attend, backend, device) for name, backend in _KERNELS.items()}
        return times[kernel] > _FAR_SLOWER * min(times.values())
    return False


def _work(node: Node) -> int:
    query, key, _ = (traced_shape(example(arguments(node)[name])) for name in _OPERANDS)
    return math.prod(query) * key[-2]


def _on_made_up_values(node: Node, device: torch.device) -> Callable[[], torch.Tensor]:
    given, generator = arguments(node), torch.Generator(device)
    for name in _OPERANDS:
        traced = example(given[name])
        given[name] = torch.randn(traced_shape(traced), dtype=traced.dtype, device=device, generator=generator)
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, **given)


def _milliseconds(attend: Callable[[], torch.Tensor], first: SDPBackend, device: torch.device) -> float:
    """From a CUDA graph, since launching a short attention takes longer than running it."""

    def repeat() -> None:
        for _ in range(_CALLS):
            attend()

    # The choice is the whole process's, so no kernel is turned off.
    order = dict.fromkeys([first, *_KERNELS.values(), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    with sdpa_kernel(list(order), set_priority=True):
        graph, _ = capture_cuda_graph(repeat, device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(marks))
