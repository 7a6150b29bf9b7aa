"""The names of the default criteria. Reports read them too, so this module imports nothing."""

# Scripts may rely on this order, which is that of the JSON.
DEFAULTS = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc", "mdsc", "nlc", "region", "lrc")
DEFAULTS_WITHOUT_REFERENCE = ("nc", "tknc", "tknp", "nlc")

# Runs and checkpoints of format 1 lack this default. That alone never stops them from being combined, resumed or gated.
MISSING_FROM_FORMAT_1 = "lrc"
DEFAULTS_OF_FORMAT_1 = tuple(name for name in DEFAULTS if name != MISSING_FROM_FORMAT_1)

# Reports show the most informative criteria first, going by the results in docs/choosing-a-criterion.md.
BY_EVIDENCE = ("lrc", "region", "tknc", "nc", "kmnc", "snac", "nbc", "dsc", "lsc", "mdsc", "nlc", "tknp")
