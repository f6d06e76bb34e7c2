"""Triton kernels for decoding, offered as a graph rewrite."""
