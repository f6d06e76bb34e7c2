"""`quality=`: the fastest lossy code that holds a quality budget on whole results."""
