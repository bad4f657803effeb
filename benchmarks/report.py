"""Time the report of a run whose steps are repeated up to 10,000: to write it, and to open it.

Usage: python -m benchmarks.report RUN
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.browser import chromium, opened
from tests.support.running import OFFBEAT, Folder, lengthen

PAINTED = (
    "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, chromium() as browser:
        weights = shutil.ignore_patterns("checkpoints", "*.safetensors")
        copy = shutil.copytree(sys.argv[1], Path(temporary) / "run", ignore=weights)
        lengthen(Folder(copy), 10_000)
        start = time.monotonic()
        subprocess.run([*OFFBEAT, "report", copy], check=True)
        megabytes = (copy / "report.html").stat().st_size / 1e6
        print(f"Writing {megabytes:.1f} MB took {time.monotonic() - start:.1f} s.")
        for _ in range(3):
            with opened(browser, copy / "report.html") as page:
                print(f"From the request to the painted page: {page.evaluate(PAINTED) / 1e3:.2f} s")
