"""The kernels, each behind a `torch.library.triton_op`, which AOTInductor compiles into its package."""
