"""The study of Dong et al.: coverage against robustness."""
