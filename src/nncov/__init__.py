"""Find where a neural network fails and what its test set lacks. Start with `check`."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads on first use, so that importing nncov does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
