"""Long checks that CI does not run: faults, fuzzed parsers and packaging."""
