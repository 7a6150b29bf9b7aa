"""Coverage-guided fuzzing of image models."""
