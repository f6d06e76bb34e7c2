"""What a backend is, and what building one takes: transforms, export and compile jobs."""
