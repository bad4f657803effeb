"""With this folder on PYTHONPATH, roles are forked from the warm servers whoever starts them.

That reaches the roles of a controller that Slurm starts, and those that Ray starts. Python runs
this before the program, so the client (see warm.py) keeps a role's command line and environment.
"""

import os
import sys
from pathlib import Path

ROLES = [f"offbeat.launch.roles.{role}" for role in ("learner", "engine", "actor")]

words = [word for word in sys.orig_argv[1:] if word != "-P"]
if len(words) > 1 and words[0] == "-m" and words[1] in ROLES:
    sys.path.insert(0, str(Path(__file__).parents[3]))
    from tests.support import warm

    # The servers have the path without this folder, which comes first.
    if rest := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = rest
    warm.call(os.environ[warm.FOLDER], *words[1:])
