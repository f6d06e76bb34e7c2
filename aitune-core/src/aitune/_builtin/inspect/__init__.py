"""Finding the modules that run, and how long they take."""
