"""From tasks to plans: building, verifying, timing and selecting candidates."""
