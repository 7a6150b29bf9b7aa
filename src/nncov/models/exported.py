"""Programs from torch.export. Their files hold pickles, so loading one is running the user's code."""

import logging
import warnings
from pathlib import Path
from types import MethodType

import torch

from nncov.errors import NncovError, describe_error
from nncov.io.files import first_bytes
from nncov.models.model import Model


def exported_model(path: Path) -> Model:
    first_bytes(path)
    log = logging.getLogger("torch.export")
    level = log.level
    log.setLevel(logging.ERROR)  # It prints a traceback before it tries an older format.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.export.load(path)
            module = program.module()
    except Exception as error:
        raise NncovError(
            f"{path} is damaged, or is no program that this torch can load ({describe_error(error)}). Export it again."
        ) from error
    finally:
        log.setLevel(level)
    # The mode was fixed at export, and the program refuses even to be asked for it.
    for name in ("train", "eval"):
        vars(module)[name] = MethodType(lambda self, *_: self, module)
    for part in module.modules():
        part.training = False
    inputs = program.graph_signature.user_inputs
    shape = next(getattr(node.meta.get("val"), "shape", ()) for node in program.graph.nodes if node.name in inputs)
    sizes = [size if isinstance(size, int) else None for size in shape]
    pictures = len(sizes) == 4 and sizes[1] in (1, 3)
    vars(module)["input_channels"] = sizes[1] if pictures else None
    size = (sizes[2], sizes[3]) if pictures and sizes[2] and sizes[3] else None
    return Model(module, str(path), image_size=size, fixed_batch=sizes[0] if sizes else None)
