"""Every kind of dataset, as the batches that the kernel records."""
