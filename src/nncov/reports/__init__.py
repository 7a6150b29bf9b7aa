"""Results in the forms that people and programs read. Nothing here needs a model."""
