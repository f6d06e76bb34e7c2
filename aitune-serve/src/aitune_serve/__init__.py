"""`aitune serve`: a checkpoint behind an HTTP server. The command is its only interface."""
