"""What every searcher shares: valid inputs, verdicts, the findings folder, and replay."""
