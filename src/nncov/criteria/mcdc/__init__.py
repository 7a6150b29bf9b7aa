"""Modified condition/decision coverage (MC/DC) for neural networks, computed without a loop over all pairs of inputs.

An obligation is a pair of neurons: a condition in one layer, and a decision in the layer that runs next. `rule` says
when two inputs meet an obligation, and `store` keeps the inputs. `groups` and `solver` find the obligations that are
met, and `criteria` holds the criteria `ss`, `sv`, `vs` and `vv`.

Throughout, `conditions` and `decisions` are the two layers' values, as arrays of shape (inputs, neurons).
"""
