"""`train`: the models that studies and defences need."""
