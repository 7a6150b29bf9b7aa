"""`correlate` correlates the columns of numbers in any table."""
