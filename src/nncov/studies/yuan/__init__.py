"""The experiments of Yuan et al.: diversity, faults and fuzzing."""
