"""Measure what a test set exercises in a neural network.

The public names are listed in `__init__.pyi`. Each loads on first use, so that importing nncov does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
