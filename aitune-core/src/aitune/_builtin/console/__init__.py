"""Progress and the report, on the console."""
