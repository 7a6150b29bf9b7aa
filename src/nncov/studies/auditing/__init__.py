"""`audit`: which criterion means something for one model."""
