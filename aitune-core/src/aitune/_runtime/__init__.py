"""Serving calls: tuned code where it was verified, eager everywhere else. It imports no tuning code."""
