"""Each file here reads one data format. `registry.py` lists the formats, and says how to add one."""
