"""How calls, results and modules are described and compared."""
