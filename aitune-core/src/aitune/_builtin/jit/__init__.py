"""Just-in-time mode: inspecting and tuning modules in place, as the program runs them."""
