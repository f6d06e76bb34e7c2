"""Triton kernels for decoding and denoising, offered as graph rewrites."""

# A compile job imports the package that an operator is named after, and has to find it defined.
from aitune_kernels import formats  # noqa: F401
