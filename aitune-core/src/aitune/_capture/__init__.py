"""From a dataset to tasks: batches, recorded calls, their axes, and eager's answers."""
