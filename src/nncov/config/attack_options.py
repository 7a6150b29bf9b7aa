"""The options of the commands that attack a model and estimate its robustness."""

from nncov.config.declarations import Options, declare
from nncov.config.options import (
    LAYER_OPTIONS,
    TRAIN_DATA_OPTIONS,
    HtmlOptions,
    ModelArgument,
    ModelOptions,
    SuiteArgument,
)
from nncov.config.value_types import File, Folder, Integer, ModelSpec, Number, NumberOrText, Numbers, Specs, Switch


class AttackChoiceOptions(Options):
    """Chooses attacks and their budgets."""

    heading = "Attacks"
    attacks: Specs = declare(
        None, "An attack: fgsm, bim, pgd, jsma, cw, or a function as file.py:function.", flags=["--attack", "-a"]
    )
    eps: Numbers | None = declare(None, "The budgets of the attacks that name none, such as 2/255,8/255.")
    round: Switch = declare(True, "Round examples of 8-bit data to 8 bits, so that they can be saved as images.")


class AttackOptions(ModelArgument, SuiteArgument, AttackChoiceOptions, ModelOptions, HtmlOptions):
    """Holds the options of `attack`."""

    heading = "Output"
    ignored = LAYER_OPTIONS | TRAIN_DATA_OPTIONS
    out: Folder | None = declare(None, "A new folder for the examples and a report.")


class RobustnessOptions(ModelArgument, SuiteArgument, ModelOptions, HtmlOptions):
    """Holds the options of `robustness`."""

    heading = "CLEVER"
    ignored = LAYER_OPTIONS | TRAIN_DATA_OPTIONS | {"samples"}
    norm: NumberOrText = declare(2, "The norm in which distances are measured.", metavar="1|2|inf")
    radius: Number | None = declare(
        None,
        "The radius of the ball. By default it is 40, 2 or 0.1 times the input range, for the norms 1, 2 and inf.",
        metavar="R",
    )
    batches: Integer = declare(20, "The number of sets of points for each input.")
    samples_per_batch: Integer = declare(
        16, "The number of points in a set.", flags=["--samples", "--samples-per-batch"]
    )
    rivals: Integer = declare(9, "Look at this many other classes, those with the largest logits.")
    target: Integer | None = declare(None, "Look at this class only.", metavar="CLASS")

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if self.target is not None:
            reasons["rivals"] = "only the target class is looked at"
        return reasons


class DefenceOptions(ModelArgument, SuiteArgument, AttackChoiceOptions, ModelOptions, HtmlOptions):
    """Holds the options of `defence`."""

    heading = "Model"
    ignored = LAYER_OPTIONS | TRAIN_DATA_OPTIONS | {"samples"}
    defended: ModelSpec = declare(None, "The defended model. By default it is built like the original.")
    defended_weights: File | None = declare(None, "The weights of the defended model.")

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if not (self.attacks or self.eps):
            reasons["round"] = "no attack was asked for"
        return reasons
