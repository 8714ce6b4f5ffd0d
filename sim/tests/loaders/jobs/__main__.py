"""usage: python -m jobs NAME ROOT"""

import sys
from pathlib import Path

from . import JOBS

run, _, _ = JOBS[sys.argv[1]]
run(Path(sys.argv[2]))
