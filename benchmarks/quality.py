"""Classifiers at 99% agreement with eager: `quality=`, against int8 made by hand in ONNX Runtime and OpenVINO.

Every contestant answers one sample at a time. Each may use the tuning samples, and is scored on others.
"""

from __future__ import annotations

import functools
import json
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

import aitune.torch as ait
from aitune._builtin.quality.tuning import DEFAULT_BUDGET_S
from benchmarks import samples
from benchmarks.arena import Entry
from benchmarks.models import Inputs
from benchmarks.suites import AGREEMENT, EAGER, OURS
from benchmarks.worker import Contestant

SST2, RESNET = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "microsoft/resnet-50"
_CALIBRATION, _VALIDATION = 128, 400


def _texts(count: int) -> list[Inputs]:
    tokenizer, sentences = hf.AutoTokenizer.from_pretrained(SST2), samples.sentences()
    if len(sentences) < count:
        raise ValueError(f"the installed packages have {len(sentences)} sentences, and {count} are needed")
    return [dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False)) for text in sentences[:count]]


def _pictures(count: int) -> list[Inputs]:
    """Normalised as ImageNet's models expect."""
    mean, spread = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    pictures = ((torch.tensor(np.asarray(crop)) / 255 - mean) / spread for crop in samples.crops(count))
    return [{"pixel_values": picture.permute(2, 0, 1)[None].contiguous()} for picture in pictures]


@dataclass(frozen=True)
class Task:
    """One timed call answers `timed` samples."""

    load: Callable[[], Any]
    make_samples: Callable[[int], list[Inputs]]
    tuning: int
    unseen: int
    timed: int

    def split(self) -> tuple[list[Inputs], list[Inputs]]:
        found = self.make_samples(self.tuning + self.unseen)
        return found[: self.tuning], found[self.tuning :]


TASKS = {
    "DistilBERT SST-2, 16 sentences in turn": Task(
        lambda: hf.AutoModelForSequenceClassification.from_pretrained(SST2).eval(), _texts, 5000, 2000, 16
    ),
    "ResNet-50, 2 pictures in turn": Task(
        lambda: hf.ResNetForImageClassification.from_pretrained(RESNET).eval(), _pictures, 1000, 600, 2
    ),
}


def suite(folder: Path) -> list[Entry]:
    entries = []
    for number, task in enumerate(TASKS):
        common = {"task": task, "labels": str(folder / f"labels-{number}.json")}
        contestants = {
            EAGER: ("eager", {}),
            OURS: ("optimized", {}),
            "ONNX Runtime, fp32": ("onnx_runtime", {"kind": "fp32"}),
            "ONNX Runtime, dynamic int8": ("onnx_runtime", {"kind": "dynamic"}),
            "ONNX Runtime, static int8": ("onnx_runtime", {"kind": "static"}),
            "OpenVINO, fp32": ("openvino", {"kind": "fp32"}),
            "OpenVINO, bf16": ("openvino", {"kind": "bf16"}),
            "OpenVINO, int8": ("openvino", {"kind": "static"}),
            "OpenVINO, int8 with accuracy control": ("openvino", {"kind": "controlled"}),
        }
        if not _cpu_has("bf16"):
            del contestants["OpenVINO, bf16"]
        for name, (builder, own) in contestants.items():
            stage = 2 * number + (name != EAGER)  # one task at a time, since each contestant holds 2 GB
            entries.append(Entry(task, name, f"quality:{builder}", common | own, stage))
    return entries


def _scored(
    task: str, labels: str, unseen: list[Inputs], logits: Callable[[Inputs], Any], start: float, is_eager: bool = False
) -> Contestant:
    """`labels` is the file of eager's answers to `unseen`."""
    build_s, answers = time.perf_counter() - start, [int(logits(sample).argmax()) for sample in unseen]
    if is_eager:
        Path(labels).write_text(json.dumps(answers))
    expected = json.loads(Path(labels).read_text())
    agreement = statistics.fmean(a == b for a, b in zip(answers, expected, strict=True))
    facts = {"build_s": build_s, "agreement": agreement, "unseen": len(unseen)}
    timed = unseen[: TASKS[task].timed]
    return Contestant(lambda: [logits(sample) for sample in timed], facts)


def eager(task: str, labels: str) -> Contestant:
    model, (_, unseen) = TASKS[task].load(), TASKS[task].split()
    return _scored(task, labels, unseen, lambda sample: model(**sample).logits, time.perf_counter(), is_eager=True)


def optimized(task: str, labels: str, **options: Any) -> Contestant:
    model, (tuning, unseen) = TASKS[task].load(), TASKS[task].split()
    dataset, start = [{name: batch[0] for name, batch in sample.items()} for sample in tuning], time.perf_counter()
    fast = ait.optimize(model, dataset, batch_sizes=[1], quality=ait.Quality("agreement", AGREEMENT), **options)
    report = ait.get_report(fast)
    print(report)
    winners = [trial.candidate for _, graph in report.graphs() for trial in graph.selected]
    contestant = _scored(task, labels, unseen, lambda sample: fast(**sample).logits, start)
    contestant.facts.update(winner=", ".join(winners) or EAGER, reported=report.quality.score, stats=ait.stats(fast))
    contestant.facts["trials"] = report.quality.to_dict()["trials"]
    return contestant


def _arrays(sample: Inputs) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in sample.items()}


def _export(task: str, tuning: list[Inputs], path: str) -> torch.nn.Module:
    """For a batch of one. Only an axis that varies in the samples is dynamic."""
    model, example = TASKS[task].load(), tuning[0]
    dynamic = {
        name: {axis: torch.export.Dim.AUTO for axis in range(x.ndim) if len({s[name].shape[axis] for s in tuning}) > 1}
        for name, x in example.items()
    }
    torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=dynamic, dynamo=True, external_data=False)
    return model


def _cpu_has(feature: str) -> bool:
    return feature in Path("/proc/cpuinfo").read_text()


def _lacks_vnni() -> bool:
    """Weights of 8 bits then saturate, and both libraries advise 7."""
    return not _cpu_has("vnni")


def onnx_runtime(task: str, labels: str, kind: str) -> Contestant:
    """As its manual advises: fuse a transformer, pre-process, and quantise each channel apart."""
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    tuning, unseen = TASKS[task].split()
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        config = _export(task, tuning, path).config
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
        if heads := getattr(config, "num_attention_heads", None):
            optimize_model(path, "bert", heads, config.hidden_size, opt_level=0).save_model_to_file(path)
        settings = {"per_channel": True, "reduce_range": _lacks_vnni(), "extra_options": {"DefaultTensorType": 1}}
        if kind == "dynamic":
            quantization.quantize_dynamic(path, path, ["MatMul", "Attention"], **settings)
        elif kind == "static":
            reader = _Reader(tuning[:_CALIBRATION])
            types = ["MatMul", "Gemm"] if heads else None
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                path, path, reader, op_types_to_quantize=types, activation_type=unsigned, **settings
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contestant
        session = onnxruntime.InferenceSession(path, options)
    return _scored(task, labels, unseen, lambda sample: session.run(None, _arrays(sample))[0], start)


class _Reader:
    def __init__(self, calibration: list[Inputs]) -> None:
        self.get_next = functools.partial(next, map(_arrays, calibration), None)


def openvino(task: str, labels: str, kind: str) -> Contestant:
    """By NNCF. With accuracy control, it puts layers back into fp32 until the agreement holds on its own samples."""
    import nncf
    import openvino as ov

    tuning, unseen = TASKS[task].split()
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        module = _export(task, tuning, f"{folder}/model.onnx")
        model = ov.convert_model(f"{folder}/model.onnx")
    overflow = nncf.OverflowFix.ENABLE if _lacks_vnni() else nncf.OverflowFix.DISABLE
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=overflow)
    model_type = nncf.ModelType.TRANSFORMER if hasattr(module.config, "num_attention_heads") else None
    calibration = nncf.Dataset(tuning[:_CALIBRATION], _arrays)
    settings = {"subset_size": _CALIBRATION, "model_type": model_type}
    if kind == "static":
        model = nncf.quantize(model, calibration, advanced_parameters=advanced, **settings)
    elif kind == "controlled":
        labelled = [(sample, int(module(**sample).logits.argmax())) for sample in tuning[-_VALIDATION:]]
        signal.alarm(round(DEFAULT_BUDGET_S))  # ends this contestant: NNCF has no limit, and can take hours
        model = nncf.quantize_with_accuracy_control(
            model,
            calibration,
            nncf.Dataset(labelled, lambda pair: _arrays(pair[0])),
            _validate,
            max_drop=1 - AGREEMENT,
            advanced_quantization_parameters=advanced,
            advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=32),
            **settings,
        )
        signal.alarm(0)
    precision = {"INFERENCE_PRECISION_HINT": "bf16" if kind == "bf16" else "f32"}
    request = ov.compile_model(model, "CPU", precision).create_infer_request()
    return _scored(task, labels, unseen, lambda sample: request.infer(_arrays(sample), share_inputs=True)[0], start)


def _validate(compiled: Any, labelled: Any) -> tuple[float, list[list[Any]]]:
    """The agreement, and each sample's logits, by which NNCF ranks the layers."""
    pairs = [(compiled(_arrays(sample))[0], label) for sample, label in labelled]
    return statistics.fmean(int(logits.argmax()) == label for logits, label in pairs), [[logits] for logits, _ in pairs]
