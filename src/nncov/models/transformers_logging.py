"""Keeps the transformers package from printing while nncov uses it."""

from collections.abc import Iterator
from contextlib import contextmanager

from nncov.io.user_code import import_extra


@contextmanager
def quiet_logging() -> Iterator[None]:
    """Switch off the warnings and the progress bars of transformers inside the block."""
    logging = import_extra("transformers", "text").utils.logging
    previous_level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(previous_level)
        if had_progress_bars:
            logging.enable_progress_bar()
