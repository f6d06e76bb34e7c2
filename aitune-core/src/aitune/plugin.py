"""All that a plugin may use of the core, beside `aitune.hookimpl` and `aitune.errors`."""

from aitune._backend.backend import (
    Backend,
    Candidate,
    FlatBackend,
    Requirements,
    Runner,
    Target,
    checked_config,
    describe_config,
)
from aitune._backend.compiled import CompiledBackend
from aitune._backend.export import Exported, export_graph
from aitune._backend.job import Job
from aitune._backend.quantization import Quantization
from aitune._backend.quantized_layer import QuantizedLayer
from aitune._backend.registry import find_backend
from aitune._backend.shape_guard import ShapeGuard
from aitune._backend.transforms import Transform, Transformed
from aitune._base.config import config
from aitune._base.cuda_graph import capture_cuda_graph
from aitune._base.events import Event
from aitune._base.graph_rewrite import GraphRewrite
from aitune._base.host import cpu_features, package_version
from aitune._base.plugins import plugin_manager
from aitune._builtin.blockwise.backend import Blockwise
from aitune._builtin.compat.backend_config import BackendConfig
from aitune._builtin.cuda_graphs.backend import CudaGraphs
from aitune._builtin.cuda_graphs.cache import CudaGraphCache
from aitune._builtin.local_jobs.plugin import run_job_locally
from aitune._builtin.onnx.source import OnnxSource
from aitune._builtin.precision import Autocast, ChannelsLast, Precision, autocasting
from aitune._builtin.stacks import precisions, widenings, with_default_wrappers
from aitune._builtin.strategy.base import TuneStrategy
from aitune._builtin.strategy.search import Result
from aitune._builtin.strategy.search import StrategySearch as Search
from aitune._report.trial import Trial
from aitune._runtime.adapter import ModuleAdapter
from aitune._runtime.approximation import Approximation, ApproximationSeries
from aitune._runtime.step import StepRunner, TunedStep
from aitune._search.phases import active_tolerance
from aitune._spec.codec import decode_constant, encode_constant
from aitune._spec.compare import Tolerance
from aitune._spec.graph import Axis, GraphSpec, Sample, Shapes, TensorSpec
from aitune._spec.tensors import converted_copy
from aitune._spec.tree import ValueAdapter

# Earlier names, which stay.
Contest = Search
StepCode = StepRunner
stacked = with_default_wrappers

__all__ = [
    "Approximation",
    "ApproximationSeries",
    "Autocast",
    "Axis",
    "Backend",
    "BackendConfig",
    "Blockwise",
    "Candidate",
    "ChannelsLast",
    "CompiledBackend",
    "Contest",
    "CudaGraphCache",
    "CudaGraphs",
    "Event",
    "Exported",
    "FlatBackend",
    "GraphRewrite",
    "GraphSpec",
    "Job",
    "ModuleAdapter",
    "OnnxSource",
    "Precision",
    "Quantization",
    "QuantizedLayer",
    "Requirements",
    "Result",
    "Runner",
    "Sample",
    "Search",
    "ShapeGuard",
    "Shapes",
    "StepCode",
    "StepRunner",
    "Target",
    "TensorSpec",
    "Tolerance",
    "Transform",
    "Transformed",
    "Trial",
    "TuneStrategy",
    "TunedStep",
    "ValueAdapter",
    "active_tolerance",
    "autocasting",
    "capture_cuda_graph",
    "checked_config",
    "config",
    "converted_copy",
    "cpu_features",
    "decode_constant",
    "describe_config",
    "encode_constant",
    "export_graph",
    "find_backend",
    "package_version",
    "plugin_manager",
    "precisions",
    "run_job_locally",
    "stacked",
    "widenings",
    "with_default_wrappers",
]
