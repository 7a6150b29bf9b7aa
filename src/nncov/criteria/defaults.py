"""The names of the default criteria. Reports read them too, so this module imports nothing."""

# Scripts may rely on this order, which is that of the JSON.
DEFAULTS = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc", "mdsc", "nlc", "region")
DEFAULTS_WITHOUT_REFERENCE = ("nc", "tknc", "tknp", "nlc")

# Reports show the most informative criteria first, going by the results in docs/choosing-a-criterion.md.
BY_EVIDENCE = ("region", "tknc", "nc", "kmnc", "snac", "nbc", "dsc", "lsc", "mdsc", "nlc", "tknp")
