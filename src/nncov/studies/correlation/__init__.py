"""`study correlation` asks whether coverage goes with robustness, after Dong et al. 2019."""
