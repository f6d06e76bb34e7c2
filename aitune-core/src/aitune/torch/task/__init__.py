"""The parent of `aitune.torch.task.profiling`."""
