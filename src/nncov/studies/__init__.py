"""Studies: grids of tasks whose results are stored one by one."""
