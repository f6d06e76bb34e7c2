"""`TuneStrategy`, the documented way to write a strategy, on top of the kernel's search."""
