"""Code that takes a module's large weights as inputs, so that no job, package or checkpoint holds a copy of them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from aitune.errors import BackendUnavailableError
from aitune_backend_inductor.torch_private import set_positional_inputs

# Smaller ones, such as gains and biases, stay constants: arithmetic on them is then folded, and they add up to little.
_MIN_ELEMENTS = 1 << 12


def shareable(program: ExportedProgram, module: torch.nn.Module) -> dict[str, str]:
    """From the program's name for each such weight to the module's, in the order of the program's inputs."""
    plain = [(name, weight) for name, weight in module.named_parameters() if type(weight) is torch.nn.Parameter]
    large = [(name, weight) for name, weight in plain if weight.ndim > 1 and weight.numel() >= _MIN_ELEMENTS]
    # With an axis of size 1, a convolution's weight is contiguous in either layout, and a load could not tell which.
    large = [(name, weight) for name, weight in large if 1 not in weight.shape[1:]]
    names = {id(weight): name for name, weight in large if weight.layout == torch.strided and weight.is_contiguous()}
    held = {target: id(program.state_dict[target]) for target in program.graph_signature.parameters}
    return {target: names[identity] for target, identity in held.items() if identity in names}


def describe(module: torch.nn.Module, names: Iterable[str]) -> list[list[str]]:
    """JSON from which `find` gets these weights again."""
    return [[name, _type_of(module.get_parameter(name))] for name in names]


def find(module: torch.nn.Module, described: list[list[str]]) -> list[torch.Tensor]:
    """The code does not check its inputs, so a weight of another shape or dtype must not reach it."""
    weights = dict(module.named_parameters(remove_duplicate=False)) if described else {}
    for name, wanted in described:
        if name not in weights or _type_of(weights[name]) != wanted:
            raise BackendUnavailableError(
                f"the code reads the weight {name} as {wanted}, and the module has none such; "
                "share_weights=True cannot be combined with a transform that converts weights"
            )
    return [weights[name].detach() for name, _ in described]


def _type_of(weight: torch.Tensor) -> str:
    return f"{weight.dtype}{list(weight.shape)}, {'' if weight.is_contiguous() else 'not '}contiguous"


@contextlib.contextmanager
def left_out(program: ExportedProgram, targets: Collection[str]) -> Iterator[None]:
    """For saving the program with a single value in the place of each of these weights."""
    weights = {target: program.state_dict[target] for target in targets}
    try:
        for target, weight in weights.items():
            program.state_dict[target] = torch.nn.Parameter(weight.new_zeros(1), weight.requires_grad)
        yield
    finally:
        program.state_dict.update(weights)


@contextlib.contextmanager
def large_inputs_left_out(program: ExportedProgram) -> Iterator[None]:
    """For saving a program that takes its weights as inputs, with only their sizes."""
    args, kwargs = inputs = program.example_inputs
    try:
        program.example_inputs = tuple(x.to("meta") if _is_weight_like(x) else x for x in args), kwargs
        yield
    finally:
        program.example_inputs = inputs


def _is_weight_like(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() >= _MIN_ELEMENTS


def fill_in(program: ExportedProgram, targets: Collection[str]) -> None:
    """Put zeros in the place of what was left out, all in one piece of memory. Compiling reads only the sizes."""
    placeholders = program.graph.find_nodes(op="placeholder")
    names = program.graph_signature.inputs_to_parameters
    weights = {names[node.name]: node.meta["val"] for node in placeholders if names.get(node.name) in targets}
    for target, zeros in zip(weights, _zeros([(like, like.device) for like in weights.values()]), strict=True):
        program.state_dict[target] = torch.nn.Parameter(zeros, requires_grad=False)
    args, kwargs = program.example_inputs
    traced = [node.meta["val"] for node in placeholders if node.name in program.graph_signature.user_inputs]
    missing = iter(_zeros([(x, like.device) for x, like in zip(args, traced, strict=True) if x.is_meta]))
    program.example_inputs = tuple(next(missing) if x.is_meta else x for x in args), kwargs


def _zeros(wanted: list[tuple[torch.Tensor, torch.device]]) -> list[torch.Tensor]:
    """Like these tensors. They are no views of each other, which a tracer would have to follow."""
    size = max((like.numel() * like.element_size() for like, _ in wanted), default=0)
    devices = {device for _, device in wanted}
    memory = {device: torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage() for device in devices}
    return [torch.empty(0, dtype=x.dtype, device=at).set_(memory[at], 0, x.shape, x.stride()) for x, at in wanted]


@contextlib.contextmanager
def as_inputs(program: ExportedProgram, targets: list[str]) -> Iterator[None]:
    """For compiling the program with these weights before its own inputs. Its example inputs keep them."""
    specs = program.graph_signature.input_specs
    original = list(specs)
    if targets:
        if [spec.target for spec in specs if spec.target in targets] != targets:
            raise RuntimeError("a rewrite removed or reordered the program's weights")
        specs[:] = [InputSpec(InputKind.USER_INPUT, s.arg, None) if s.target in targets else s for s in specs]
        weights = [program.state_dict.pop(target).detach() for target in targets]
        set_positional_inputs(program, (*weights, *program.example_inputs[0]))
    try:
        yield
    finally:
        specs[:] = original
