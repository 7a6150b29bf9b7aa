"""Reads a program from torch.export into a `Model`. The file holds pickles, so reading it runs the user's code."""

import logging
import operator
import warnings
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nncov.errors import NncovError, describe_error
from nncov.io.files import first_bytes
from nncov.models.model import Model
from nncov.models.pixel_scale import InputScaling

# A program that refuses small batches always gets this many inputs, if its range allows that.
_PREFERRED_BATCH = 32
# The trial passes run up to this many inputs.
_TRIAL_BATCH = 4
_ARITHMETIC = ("add", "sub", "mul", "div")
_RESHAPES = ("permute", "transpose", "view", "reshape", "flatten", "unsqueeze", "squeeze", "flip", "slice")
_KEEPS_VALUES = (*_RESHAPES, "to", "_to_copy", "contiguous", "clone", "upsample_bilinear2d", "upsample_nearest2d")
_READS_NO_VALUES = ("sym_size", "_assert_tensor_metadata")


def load_exported_program(path: Path) -> Model:
    """Load a .pt2 file, with the image size and the batch sizes that it was exported for."""
    program, module = _read_program(path)

    # The mode was fixed at export, and the program's own train() and eval() raise an error.
    for name in ("train", "eval"):
        vars(module)[name] = MethodType(lambda self, *_: self, module)
    for part in module.modules():
        part.training = False

    first_input = next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    sizes = getattr(first_input.meta.get("val"), "shape", ())
    shape = tuple(size if isinstance(size, int) else None for size in sizes)
    takes_images = len(shape) == 4 and shape[1] in (1, 3)
    vars(module)["input_channels"] = shape[1] if takes_images else None
    image_size = (shape[2], shape[3]) if takes_images and shape[2] and shape[3] else None
    fixed_batch, max_batch = _read_batch_limits(program, sizes[0]) if sizes else (None, None)
    return Model(
        module,
        str(path),
        image_size=image_size,
        fixed_batch=fixed_batch,
        max_batch=max_batch,
        input_shape=shape[1:],
        scales_pixels=_scales_pixels(module),
    )


def _read_program(path: Path) -> tuple[Any, nn.Module]:
    first_bytes(path)  # This explains a file that is missing or unreadable.
    logger = logging.getLogger("torch.export")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)  # It prints a traceback before it tries an older format.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.export.load(path)
            return program, program.module()
    except Exception as error:
        raise NncovError(
            f"{path} is damaged, or is no program that this torch can load ({describe_error(error)}). Export it again."
        ) from error
    finally:
        logger.setLevel(previous_level)


def _read_batch_limits(program: Any, size: Any) -> tuple[int | None, int | None]:
    """Return the one batch size to run, or else the largest. Either is None if the program has no such limit."""
    if isinstance(size, int):
        return size, None
    expression = size.node.expr  # This is a symbol, or a formula of one, such as 2 * n.
    symbol = next(iter(expression.free_symbols), None)
    if symbol is None:
        return int(expression), None
    limits = program.range_constraints[symbol]
    least = int(limits.lower)
    most = int(limits.upper) if limits.upper.is_Integer else None
    # torch does not enforce a minimum of 2, which it puts on every dynamic size.
    if expression is symbol and least <= 2 and (most is None or most >= _TRIAL_BATCH):
        return None, most
    chosen = max(least, min(most or _PREFERRED_BATCH, _PREFERRED_BATCH))
    return int(expression.subs(symbol, chosen)), None


def _scales_pixels(module: Any) -> bool:
    """Return whether the program begins with arithmetic that only suits pixels from 0 to 255."""
    node = next(node for node in module.graph.nodes if node.op == "placeholder")
    scaling = InputScaling()
    while True:
        calls = [user for user in node.users if user.op == "call_function"]
        users = [user for user in calls if _operator_name(user) not in _READS_NO_VALUES]
        if len(users) != 1 or users[0].args[0] is not node:
            break
        node = users[0]
        name = _operator_name(node).removesuffix("_")
        constant = _mean_of_constant(module, node.args[1]) if name in _ARITHMETIC else None
        if constant is not None:
            scaling.apply(name, constant)
        elif name not in _KEEPS_VALUES:
            break
    return scaling.suits_8_bit_pixels()


def _operator_name(node: Any) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _mean_of_constant(module: nn.Module, argument: Any) -> float | None:
    """Return the mean of a number or a stored tensor, or None if the argument is computed from the input."""
    while isinstance(argument, torch.fx.Node) and argument.op == "call_function":
        if _operator_name(argument) not in (*_KEEPS_VALUES, "lift_fresh_copy", "detach", "detach_"):
            return None
        argument = argument.args[0]
    if isinstance(argument, torch.fx.Node) and argument.op == "get_attr":
        argument = operator.attrgetter(str(argument.target))(module)
    if isinstance(argument, Tensor):
        return float(argument.detach().float().mean())
    return float(argument) if isinstance(argument, int | float) else None
