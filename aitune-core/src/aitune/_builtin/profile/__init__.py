"""Where the time of one run goes."""
