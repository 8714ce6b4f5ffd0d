"""Training jobs as people write them, with a sleep for the accelerator.

Each imports its own libraries, since importing them all would take longer than a job runs.
"""

from . import frameworks, plain, pytorch, yolo  # noqa: F401 (they register their jobs)
from .common import JOBS

__all__ = ["JOBS"]
