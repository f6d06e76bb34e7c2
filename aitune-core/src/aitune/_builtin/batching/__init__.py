"""`ait.batched`: concurrent calls, merged into batches."""
