"""`Blockwise`: a model's own Python around its compiled blocks."""

from __future__ import annotations

import collections
import contextlib
import copy
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from aitune._backend.backend import Backend, Requirements, Runner
from aitune._backend.job import Job
from aitune._backend.job_pool import run_jobs, start_early
from aitune._backend.registry import load_backend, runner_of, save_backend
from aitune._base.text import summary
from aitune._builtin.blockwise.binding import Bindings, bound_copy
from aitune._builtin.blockwise.build import KindBuild, KindCode
from aitune._builtin.blockwise.find import find_blocks, find_groups, structure_of, weight_share, with_exposed_blocks
from aitune._builtin.blockwise.kinds import Kind, Survey, survey
from aitune._builtin.blockwise.pictures import as_compiled
from aitune._builtin.blockwise.signature import Signer
from aitune._builtin.blockwise.weights import weights_of
from aitune._runtime.follow import FollowsChanges
from aitune._spec.codec import decode_graph, encode_graph
from aitune._spec.graph import GraphSpec, Sample, Shapes
from aitune.errors import BackendUnavailableError


class Blockwise(Backend, FollowsChanges):
    """Has `backend` compile one block of each kind, with its weights as inputs. The model is never exported.

    Each of `variants` compiles every kind too, and replaces `backend` for the kinds on which it is faster.
    It declines a model whose compiled blocks would hold less than `min_share` of the weights, embeddings aside.
    A repeated module with layers of its own around its blocks is compiled whole, up to `max_unrolled` such blocks.
    With `channels_last`, blocks take and return their pictures in that layout, if the model's own code allows it.
    """

    backend_id = "aitune.blockwise"
    runs_module = False
    calls_forward = shares_weights = any_layout = True

    def __init__(
        self,
        backend: Backend,
        variants: Sequence[Backend] = (),
        *,
        min_share: float = 0.0,
        max_unrolled: int = 0,
        channels_last: bool = False,
    ) -> None:
        for given in (backend, *variants):
            if not isinstance(given, Backend):
                raise TypeError(f"Blockwise takes backends, such as TorchInductorAotBackend(), not {given!r}.")
        if not 0 <= min_share <= 1:
            raise ValueError(f"min_share must be from 0 to 1, not {min_share!r}.")
        if not isinstance(max_unrolled, int) or max_unrolled < 0:
            raise ValueError(f"max_unrolled must be a number of blocks, not {max_unrolled!r}.")
        self.backend, self.variants = backend, list(variants)
        self.min_share, self.max_unrolled, self.channels_last = min_share, max_unrolled, channels_last
        self._description = f"{backend.describe()} + block by block"
        self.ahead_of_time, self.guards_shapes = backend.ahead_of_time, backend.guards_shapes
        self._builds: list[KindBuild] | None = None
        self._notes: list[str] = []
        self._refused: set[int] = set()  # batch sizes at which every block would run eager

    @staticmethod
    def count_repeats(module: torch.nn.Module) -> int:
        """How many blocks of its commonest structure `module` has. Nothing is run to find out."""
        return max(collections.Counter(map(structure_of, find_blocks(module).values())).values(), default=0)

    def compile_jobs(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> list[Job]:
        if reason := self.backend.why_unavailable(device):
            raise BackendUnavailableError(reason)
        module = with_exposed_blocks(module)
        groups, builds = set(find_groups(module, self.max_unrolled)), list[KindBuild]()
        while True:
            found = survey(module, graph_spec, data, groups, self.channels_last)
            builds = self._prepare(module, found, groups, cache_dir, builds)
            if groups.isdisjoint(found.reasons):
                break
            groups -= found.reasons.keys()  # the blocks in them may still compile
        self._require_enough(module, found, [build.kind for build in builds])
        self._builds, self._survey = builds, Survey(reasons=found.reasons, uncalled=found.uncalled)
        # One job of each kind comes before any variant, in case time runs out.
        jobs = [build.jobs for build in builds]
        return [*(job for own in jobs for job in own[:1]), *(job for own in jobs for job in own[1:])]

    def _prepare(
        self, module: torch.nn.Module, found: Survey, groups: set[str], cache_dir: Path, ready: list[KindBuild]
    ) -> list[KindBuild]:
        """Export each kind that is not `ready`, until a group fails. Groups take longest, so their jobs start first."""
        if groups.isdisjoint(found.reasons):
            self._require_enough(module, found, found.kinds)
        builds: list[KindBuild] = []
        for kind in sorted(found.kinds, key=lambda kind: (kind.blocks[0] not in groups, -_depth(module, kind))):
            if not groups.isdisjoint(found.reasons):
                return [*ready, *builds]
            if same := [build for build in ready if build.kind.is_like(kind)]:
                builds.append(same[0])
                continue
            build = KindBuild(kind, found.kinds.pop(kind), kind.spec.input_spec.tensors[0].device)
            try:
                build.prepare(module, [self.backend, *self.variants], cache_dir)
            except Exception as error:
                traceback.print_exc()
                found.leave_eager(kind.blocks, summary(error))
            else:
                builds.append(build)
                start_early(build.jobs if kind.blocks[0] in groups else build.jobs[:1])
        return builds

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        if self._builds is None:
            run_jobs(self.compile_jobs(module, graph_spec, data, torch.device(device), Path(cache_dir).absolute()))
        builds, self._builds = self._builds or [], None
        bindings: Bindings = {}
        errors, exposed = [], with_exposed_blocks(module)
        for build in builds:
            try:
                bindings[build.finish(exposed, graph_spec.batch_sizes[-1])] = build.kind.blocks
            except Exception as error:
                traceback.print_exc()
                self._survey.leave_eager(build.kind.blocks, summary(error))
                errors.append(error)
        if not bindings:
            raise errors[0]
        self._require_enough(exposed, self._survey, [code.kind for code in bindings])
        self._notes = self._describe_build(bindings)
        self._refused = {size for b in builds for size in b.refused} - {size for b in builds for size in b.served}
        return self._bind(module, graph_spec, bindings)

    def _require_enough(self, module: torch.nn.Module, found: Survey, kinds: Iterable[Kind]) -> None:
        names = {name for kind in kinds for name in kind.blocks}
        cause = next((f"; {name}: {why}" for name, why in found.reasons.items() if name not in names), "")
        if not names and not cause:
            raise BackendUnavailableError("the module calls no repeated blocks")
        if not names:
            raise BackendUnavailableError(f"none of its blocks can be compiled apart{cause}")
        if (share := weight_share(module, names, found.uncalled)) < self.min_share:
            raise BackendUnavailableError(f"the blocks that can be compiled hold {share:.0%} of its weights{cause}")

    def _describe_build(self, bindings: Bindings) -> list[str]:
        served = {name for names in bindings.values() for name in names}
        notes = [f"{_counted(len(served), 'block')} on {_counted(len(bindings), 'build')}"]
        for code, names in bindings.items():
            if code.backend.describe() != self.backend.describe():
                notes.append(f"{_some(names)}: {code.backend.describe()}")
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._survey.reasons.items():
            by_reason.setdefault(reason, []).append(name)
        return [*notes, *(f"eager for {_some(names)}: {reason}" for reason, names in by_reason.items())]

    def _bind(self, module: torch.nn.Module, graph_spec: GraphSpec, bindings: Bindings) -> Blockwise:
        self.graph_spec, self._bindings = graph_spec, bindings
        self._copy, self._patches = bound_copy(with_exposed_blocks(module), bindings), _patched_forwards(module)
        return self

    def rebound(self, module: torch.nn.Module) -> Backend | None:
        """Each block keeps its code if it still has its kind's signature, and otherwise runs eager."""
        # A new patch may keep state out of sight, as diffusers' caches do, which any trial call would disturb.
        if _patched_forwards(module).keys() - self._patches.keys():
            return None
        parts = dict(with_exposed_blocks(module).named_modules())
        blocks = {name: parts[name] for code in self._bindings for name in code.kind.blocks if name in parts}
        bindings: Bindings = {code: _matching(code, blocks) for code in self._bindings}
        if not any(bindings.values()):
            return None
        return copy.copy(self)._bind(module, self.graph_spec, bindings)  # noqa: SLF001 (an instance of this class)

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return not self._refused or self.graph_spec.batch_size(shapes) not in self._refused

    def make_runner(self, graph_spec: GraphSpec) -> Runner:
        return graph_spec.caller(self._copy.forward)

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._copy.forward(*args, **kwargs)

    def describe(self) -> str:
        return self._description

    def report_notes(self) -> list[str]:
        return self._notes

    def save_state(self, folder: Path) -> dict[str, Any]:
        served = [(code, names) for code, names in self._bindings.items() if names]
        kinds = [
            {
                "spec": encode_graph(code.kind.spec),
                "blocks": list(names),
                "shapes": code.kind.shapes,
                "layout": code.layout,
                "pictures": code.kind.pictures,
                "backend": save_backend(code.backend, folder / str(number)),
            }
            for number, (code, names) in enumerate(served)
        ]
        return {"kinds": kinds, "description": self._description}

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        """The whole model's trace has shown that it is the saved one, or else its first calls are checked."""
        exposed, kinds = with_exposed_blocks(module), enumerate(state["kinds"])
        codes = [_load_code(saved, folder / str(number), exposed, device) for number, saved in kinds]
        self = cls(codes[0].backend)
        self._description = str(state["description"])
        return self._bind(module, graph_spec, {code: code.kind.blocks for code in codes})

    def host_requirements(self) -> Requirements:
        return next(iter(self._bindings)).backend.host_requirements()


def _depth(module: torch.nn.Module, kind: Kind) -> int:
    return sum(1 for _ in module.get_submodule(kind.blocks[0]).modules())


def _load_code(saved: dict[str, Any], folder: Path, module: torch.nn.Module, device: torch.device) -> KindCode:
    spec, shapes = decode_graph(saved["spec"], device.type, device), tuple(map(tuple, saved["shapes"]))
    weights = weights_of(module.get_submodule(saved["blocks"][0]))
    pictures = tuple(saved.get("pictures", ()))
    weightless, graph = as_compiled(weights, spec, pictures)
    backend = load_backend(saved["backend"], folder, weightless, graph, device)
    # A signature holds only for the software that took it, so none is saved.
    kind = Kind(spec, tuple(saved["blocks"]), shapes, Signer(spec, shapes).sign(weights), pictures)
    return KindCode(kind, saved["layout"], backend, runner_of(backend, graph))


def _patched_forwards(module: torch.nn.Module) -> dict[int, Any]:
    """By id, the `forward`s that were set on instances."""
    return {id(patch): patch for part in module.modules() if (patch := vars(part).get("forward")) is not None}


def _matching(code: KindCode, blocks: dict[str, torch.nn.Module]) -> list[str]:
    kind, names = code.kind, []
    signer = Signer(kind.spec, kind.shapes)
    for name in kind.blocks:
        with contextlib.suppress(Exception):  # the block is gone, or can no longer be compiled
            weights = weights_of(blocks[name])
            if weights.layout == code.layout and signer.sign(weights) == kind.signature:
                names.append(name)
    return names


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
