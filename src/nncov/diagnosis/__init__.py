"""Find where a model fails and what its test set lacks, from the activations of all layers."""
