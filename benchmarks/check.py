"""Time `offbeat check` on each planted mistake, from the launch to the exit.

Usage: python -m benchmarks.check
"""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import mistakes
from tests.support.running import OFFBEAT

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder, seconds = mistakes.plant(Path(temporary)), []
        env = os.environ | {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
        for mistake, cause in (mistakes.REFUSED | mistakes.WARNED).items():
            start, command = time.monotonic(), [*OFFBEAT, *mistakes.arguments(mistake)]
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            seconds.append(time.monotonic() - start)
            assert cause in done.stdout + done.stderr, mistake
            print(f"{seconds[-1]:5.1f} s  {mistake}\n{done.stderr}", end="")
    median = statistics.median(seconds)
    print(f"{len(seconds)} mistakes: {median:.1f} s at the median, and {max(seconds):.1f} at most.")
