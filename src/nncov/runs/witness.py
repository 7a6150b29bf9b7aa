"""`witness`: the inputs behind an MC/DC obligation."""

from nncov.criteria.mcdc.criteria import ConditionDecision
from nncov.errors import UsageError
from nncov.io.files import PathLike
from nncov.runs.combination import restore_criterion
from nncov.runs.run import Run, as_run


def witness(run: Run | PathLike, criterion: str, layer: str, condition: int, decision: int) -> tuple[int, int] | None:
    """The indices of two inputs that meet an obligation, or None if no pair does. No model is needed.

    The obligation is of neuron `condition` in `layer`, and neuron `decision` in the layer after it. With given
    pairs both indices are that of the pair.
    """
    found = restore_criterion(as_run(run), criterion)
    if not isinstance(found, ConditionDecision):
        raise UsageError(f"Only ss, sv, vs and vv have witnesses, and {criterion} is none of them.")
    return found.witness(layer, condition, decision)
