"""Coverage criteria. They receive activations and never see a model."""
