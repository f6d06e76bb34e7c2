"""Import this to have modules tuned as the program runs."""

from aitune._builtin.jit.switch import start

start()
