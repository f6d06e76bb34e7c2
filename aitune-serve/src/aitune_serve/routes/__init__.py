"""One route for each kind of model."""
