"""A file for each attack, and the way from a specification to one."""

from collections.abc import Iterable, Sequence

from nncov.adversarial.attacks.base import Attack, AttackFunction, UserAttack
from nncov.adversarial.attacks.cw import CarliniWagner
from nncov.adversarial.attacks.gradient import Bim, Fgsm, Pgd
from nncov.adversarial.attacks.jsma import Jsma
from nncov.config.parameters import from_text, parameters
from nncov.config.specs import split_spec
from nncov.errors import UsageError, suggest_choice
from nncov.io.user_code import load_object, names_user_code

AttackLike = str | AttackFunction

BUILT_IN: dict[str, type[Attack]] = {kind.name: kind for kind in (Fgsm, Bim, Pgd, Jsma, CarliniWagner)}
# In shares of the input range.
BUDGETS = {"inf": (1 / 255, 2 / 255, 4 / 255, 8 / 255), "2": (0.25, 0.5, 1.0, 2.0), "1": (2.5, 5.0, 10.0, 20.0)}


def create_attacks(
    specs: AttackLike | Iterable[AttackLike] | None,
    eps: float | Sequence[float] | None = None,
    bounds: tuple[float, float] | None = None,
) -> list[Attack]:
    """An attack with a budget that names none is run at each of `eps`."""
    budgets = [eps] if isinstance(eps, int | float) else [] if eps is None else list(eps)
    span = bounds[1] - bounds[0] if bounds else 1
    attacks: list[Attack] = []
    used = False
    for spec in [specs] if isinstance(specs, str) or callable(specs) else specs or ["pgd:exact=true"]:
        if not isinstance(spec, str) or names_user_code(spec, BUILT_IN):
            attacks.append(UserAttack(load_object(spec) if isinstance(spec, str) else spec))
            continue
        name, params = split_spec(spec)
        if name not in BUILT_IN:
            raise UsageError(f"Unknown attack '{name}'. {suggest_choice(name, [*BUILT_IN, 'file.py:function'])}")
        if "eps" in params or "eps" not in parameters(BUILT_IN[name]):
            attacks.append(from_text(BUILT_IN[name], params))
            continue
        usual, used = BUDGETS[from_text(BUILT_IN[name], {**params, "eps": "1"}).params["norm"]], True
        for budget in budgets or [share * span for share in usual]:
            attacks.append(from_text(BUILT_IN[name], {**params, "eps": repr(float(budget))}))
    if budgets and not used:
        raise UsageError("--eps is for fgsm, bim and pgd where they name no eps, and there is none such. Drop it.")
    return attacks
