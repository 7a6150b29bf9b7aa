"""Modified condition/decision coverage for networks (Sun et al.), without a loop over all pairs."""
