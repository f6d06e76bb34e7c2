"""Contestants for one forward pass of a model."""

from __future__ import annotations

import collections
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import filelock
import torch
import transformers as hf
from torch.utils._pytree import tree_leaves, tree_map_only

import aitune.torch as ait
from aitune._base.torch_private import clear_cublas_workspaces
from benchmarks.models import build
from benchmarks.worker import Contestant, timed, turn


def error_of(expected: Any, actual: Any) -> float:
    """The worst output's relative error. The benchmark's own, so that it does not take the product's word."""
    pairs = zip(*([x for x in tree_leaves(r) if isinstance(x, torch.Tensor)] for r in (expected, actual)), strict=True)
    errors = [(b.double() - a.double()).norm() / a.double().norm().clamp(min=1e-30) for a, b in pairs]
    return float(torch.stack(errors).max())  # unlike Python's, this max keeps a NaN


def _ready(call: Callable[[], Any], expected: Any, start: float, **facts: Any) -> Contestant:
    timed(call)
    first = time.perf_counter() - start
    for _ in range(3):  # CUDA graph trees record on the third call
        timed(call)
    facts = {"first_answer_s": first, "build_s": time.perf_counter() - start, **facts}
    return Contestant(call, {**facts, "error": error_of(expected, call())}, {"kernels": lambda: kernels(call)})


def eager(model: str, batch: int, device: str) -> Contestant:
    module, _, inputs = build(model, batch, device)
    contestant = _ready(lambda: module(**inputs), module(**inputs), time.perf_counter())
    contestant.extras["flops"] = lambda: _flops(contestant.call)
    return contestant


def _drop_attention_mask(module: torch.nn.Module) -> None:
    """Once traced, transformers builds a mask that masks nothing, but not for an attention under another name."""
    if isinstance(module, hf.PreTrainedModel) and module.config._attn_implementation == "sdpa":
        hf.AttentionInterface.register("unmasked", hf.AttentionInterface()["sdpa"])
        module.set_attn_implementation("unmasked")


def compiled(
    model: str, batch: int, device: str, mode: str | None, half: bool = False, freezing: bool = False
) -> Contestant:
    module, _, inputs = build(model, batch, device)
    expected, start = module(**inputs), time.perf_counter()
    if half:  # the inputs too, outside the timing
        module.half()
        inputs = {name: x.half() if x.is_floating_point() else x for name, x in inputs.items()}
        if "attention_mask" not in inputs:
            _drop_attention_mask(module)
    torch._inductor.config.freezing, torch.backends.cudnn.benchmark = freezing, True
    fast = torch.compile(module, mode=mode)
    if mode is None:
        return _ready(lambda: fast(**inputs), expected, start)
    # These modes overwrite their last result, so the caller has to copy it.
    return _ready(lambda: tree_map_only(torch.Tensor, torch.clone, fast(**inputs)), expected, start)


def onnx_runtime(model: str, batch: int, device: str) -> Contestant:
    """Exported for exactly these shapes, and called with arrays."""
    import onnxruntime

    module, _, inputs = build(model, batch, device)
    expected, start = module(**inputs), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, (), f"{folder}/model.onnx", kwargs=inputs, dynamo=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contestant
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return _ready(lambda: list(map(torch.from_numpy, session.run(None, arrays))), expected, start)


def openvino(model: str, batch: int, device: str) -> Contestant:
    """Exported for exactly these shapes, and called with arrays."""
    import openvino as ov

    module, _, inputs = build(model, batch, device)
    expected, start = module(**inputs), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, (), f"{folder}/model.onnx", kwargs=inputs, dynamo=True)
        compiled = ov.compile_model(
            ov.convert_model(f"{folder}/model.onnx"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
    request, arrays = compiled.create_infer_request(), {name: tensor.numpy() for name, tensor in inputs.items()}
    return _ready(
        lambda: list(map(torch.from_numpy, request.infer(arrays, share_inputs=True).values())), expected, start
    )


def winner_at(report: Any, batch: int) -> Any:
    return next((t for _, graph in report.graphs() for t in graph.selected if batch in t.serves), None)


def optimized(
    model: str, batch: int, device: str, save_to: str | None = None, cache: str | None = None, **options: Any
) -> Contestant:
    module, samples, inputs = build(model, batch, device)
    expected, start, ait.config.cache_dir = module(**inputs), time.perf_counter(), cache
    fast = ait.optimize(module, samples, **options)
    winner = winner_at(ait.get_report(fast), batch)
    contestant = _ready(lambda: fast(**inputs), expected, start, winner=winner.candidate if winner else "eager")
    contestant.facts["stats"] = ait.stats(fast)
    print(ait.get_report(fast))
    if save_to:
        ait.save(fast, save_to)
    return contestant


def retuned(model: str, batch: int, device: str, cache: str) -> Contestant:
    module, samples, inputs = build(model, batch, device)
    ait.config.cache_dir = cache
    repeats = lambda: [_tune_again(module, samples, inputs, batch, run) for run in range(5)]  # noqa: E731
    return Contestant(lambda: None, extras={"repeats": repeats})


def loaded(model: str, batch: int, device: str, path: str) -> Contestant:
    module, _, inputs = build(model, batch, device)
    start = time.perf_counter()
    fast = ait.load(module, path)
    timed(lambda: fast(**inputs))
    first = time.perf_counter() - start
    contestant = _ready(lambda: fast(**inputs), module(**inputs), start)
    contestant.facts.update(first_answer_s=first, stats=ait.stats(fast))
    clear_cublas_workspaces()  # eager's, which is no part of the winner's memory
    return contestant


def _tune_again(module: torch.nn.Module, samples: Any, inputs: Any, batch: int, run: int) -> dict[str, Any]:
    """Verify, measure and choose afresh, and time the result independently. The compiled code is reused."""
    fast = ait.optimize(module, samples, time_budget_s=301 + run)  # another budget has no cached verdict
    report = ait.get_report(fast)
    count = 7 if next(module.parameters()).is_cuda else 41  # a CPU's speed wavers from second to second
    turns = [[statistics.median(turn(lambda f=f: f(**inputs), 0.03)) for f in (module, fast)] for _ in range(count)]
    winner = winner_at(report, batch)
    latencies = {
        t.candidate: t.latency_ms[batch] for _, g in report.graphs() for t in g.trials if batch in t.latency_ms
    }
    return {
        "winner": winner.candidate,
        "reported_speedup": winner.speedup[batch],
        "timed_speedup": statistics.median(eager_ms / tuned_ms for eager_ms, tuned_ms in turns),
        "latencies": latencies,
    }


def one_at_a_time() -> filelock.BaseFileLock:
    """For a measurement that all contestants are asked for at once."""
    return filelock.FileLock(f"{tempfile.gettempdir()}/aitune-benchmark-{os.getppid()}.lock")


def kernels(call: Callable[[], Any]) -> dict[str, float]:
    """Microseconds of one call on the GPU, by kernel, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile, one_at_a_time():
        timed(call)
    totals: collections.Counter[str] = collections.Counter()
    for event in profile.key_averages():
        totals[event.key[:80]] += event.device_time_total
    return {name: round(time, 1) for name, time in totals.most_common() if time}


def _flops(call: Callable[[], Any]) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()
