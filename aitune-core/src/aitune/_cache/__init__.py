"""The persistent cache of builds and plans."""
