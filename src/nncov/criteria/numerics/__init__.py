"""The statistics, sampling and neighbour searches that criteria build on. Nothing here is a criterion."""
