"""The default criteria. Reports read this too, so it imports nothing."""

# Scripts may rely on this order, which is that of the JSON.
DEFAULTS = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc", "mdsc", "nlc", "region")
DEFAULTS_WITHOUT_REFERENCE = ("nc", "tknc", "tknp", "nlc")
# The order in which people are shown them, from the results in docs/choosing-a-criterion.md.
BY_EVIDENCE = ("region", "tknc", "nc", "kmnc", "snac", "nbc", "dsc", "lsc", "mdsc", "nlc", "tknp")
