"""The command line: each command parses, calls the library and prints. Heavy imports wait until then."""
