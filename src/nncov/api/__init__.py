"""The public functions. Each checks its options, calls an engine, and writes the outputs that were asked for.

Results are exported from here too, so that a notebook can show one however it was obtained.
"""

import nncov.reports.notebook  # noqa: F401  # Importing it registers how notebooks show each result.
from nncov.fuzzing.results import Campaign as Campaign
from nncov.fuzzing.sweep.results import Sweep as Sweep
from nncov.runs.run import Run as Run
