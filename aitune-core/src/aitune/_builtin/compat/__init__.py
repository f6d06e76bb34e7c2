"""What exists only so that programs written for NVIDIA AITune run. docs/migrating.md describes it."""
