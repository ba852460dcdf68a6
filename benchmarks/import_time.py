"""`import stepsignal` beside `import numpy`, each in a new process with compiled bytecode."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from harness import measure, print_ratio

CODE = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def seconds(module, cache):
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", CODE.format(module)]
    return float(subprocess.check_output(command, env=environment))


with tempfile.TemporaryDirectory() as folder:
    imports = ("numpy", "stepsignal", "stepsignal.tracker")
    times = measure({name: partial(seconds, name, folder) for name in imports}, 41)
print_ratio("import stepsignal / import numpy", times["stepsignal"], times["numpy"], at_most=1.3)
print_ratio("with Tracker too", times["stepsignal.tracker"], times["numpy"], at_most=1.3)
