"""The coverage criteria, which receive activations and never see a model.

The interface is in `base` (`Criterion`), `share` and `hits` (criteria that count covered cells), `reference` (what a
criterion knows of the training data) and `result`. The criteria themselves have a file for each family:

    nc         neuron coverage
    ranges     k-multisection, boundary and strong activation coverage
    topk       top-k neuron coverage and top-k patterns
    cc         cluster coverage
    surprise   likelihood, distance and Mahalanobis surprise coverage
    nlc        NeuraL Coverage
    region     region coverage, with its search for `gaps`
    lrc        layer-wise region coverage
    mcdc       the four MC/DC criteria

`numerics` holds the computations that they build on, and `registry` creates a criterion from its name.

To add a criterion, write it in a new file here with the `@register` decorator, and add the file's name to
`BUILT_IN_MODULES` in `registry.py`. `nc.py` is the shortest model, and
docs/how-to/adding-a-criterion.md has the details.
"""
