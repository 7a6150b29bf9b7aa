"""The public functions. Each checks its options, does the work, and writes the outputs that were asked for."""
