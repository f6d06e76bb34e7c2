"""Compile jobs in child processes on this host."""
