"""Builds attacks from specifications such as "pgd:eps=8/255".

To add an attack, write a subclass of `Attack` in a file of its own, and list it in `BUILT_IN_ATTACKS`.
"""

from collections.abc import Iterable, Sequence

from nncov.adversarial.attacks.apgd import Apgd
from nncov.adversarial.attacks.apgd_targeted import TargetedApgd
from nncov.adversarial.attacks.auto import Auto
from nncov.adversarial.attacks.base import Attack, AttackFunction, UserAttack
from nncov.adversarial.attacks.cw import CarliniWagner
from nncov.adversarial.attacks.jsma import Jsma
from nncov.adversarial.attacks.pgd import Bim, Fgsm, Pgd
from nncov.adversarial.attacks.square import Square
from nncov.config.specs import from_text, parameters, split_spec
from nncov.errors import UsageError, option, suggest_choice
from nncov.io.user_code import load_object, names_user_code

AttackLike = str | AttackFunction

BUILT_IN_ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack for attack in (Auto, Apgd, TargetedApgd, Square, Fgsm, Bim, Pgd, Jsma, CarliniWagner)
}
DEFAULT_ATTACK = "pgd:exact=true"
# These are multiplied by the width of the input range.
DEFAULT_BUDGETS = {
    "inf": (1 / 255, 2 / 255, 4 / 255, 8 / 255),
    "2": (0.25, 0.5, 1.0, 2.0),
    "1": (2.5, 5.0, 10.0, 20.0),
}


def create_attacks(
    specs: AttackLike | Iterable[AttackLike] | None,
    eps: Sequence[float] | None = None,
    bounds: tuple[float, float] | None = None,
) -> list[Attack]:
    """Build the attacks that `specs` name, or the default attack if there are none.

    An attack that needs a budget and names none is built once for each of `eps`, or else for each default budget.
    """
    if isinstance(specs, str) or callable(specs):
        specs = [specs]
    attacks: list[Attack] = []
    eps_applies = False
    for spec in specs or [DEFAULT_ATTACK]:
        if not isinstance(spec, str):
            attacks.append(UserAttack(spec))
            continue
        if names_user_code(spec, BUILT_IN_ATTACKS):
            attacks.append(UserAttack(load_object(spec)))
            continue
        name, params = split_spec(spec)
        if name not in BUILT_IN_ATTACKS:
            choices = [*BUILT_IN_ATTACKS, "file.py:function"]
            raise UsageError(f"Unknown attack '{name}'. {suggest_choice(name, choices)}")
        attack_class = BUILT_IN_ATTACKS[name]
        if "eps" in params or "eps" not in parameters(attack_class):
            attacks.append(from_text(attack_class, params))
            continue
        eps_applies = True
        for budget in eps or _list_default_budgets(attack_class, params, bounds):
            attacks.append(from_text(attack_class, {**params, "eps": repr(float(budget))}))
    if eps and not eps_applies:
        raise UsageError(
            f"{option('eps')} is for attacks that take a budget and name none, such as auto or pgd, and no such "
            "attack was chosen. Leave it out."
        )
    return attacks


def _list_default_budgets(
    attack_class: type[Attack], params: dict[str, str], bounds: tuple[float, float] | None
) -> list[float]:
    # An attack with any budget shows which norm the parameters stand for.
    norm = from_text(attack_class, {**params, "eps": "1"}).params["norm"]
    low, high = bounds or (0, 1)
    return [budget * (high - low) for budget in DEFAULT_BUDGETS[norm]]
