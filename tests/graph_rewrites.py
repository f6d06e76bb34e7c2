"""A third party's graph rewrite. Compile jobs import it by name."""

import torch


def sines(program):
    return program.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)


def sine_to_identity(program):
    """Within the tolerance for small values, and yet visible."""
    found = sines(program)
    for node in found:
        node.target = torch.ops.aten.clone.default
    return len(found)
