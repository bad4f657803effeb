"""A script for a sandbox: it replays a skyrl-gym episode, and writes the last step's output."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    import skyrl_gym
    from omegaconf import OmegaConf

    job = json.load(sys.stdin)
    settings = OmegaConf.create(job["settings"])
    env = skyrl_gym.make(job["name"], env_config=settings, extras=job["extras"])
    output = {"observations": env.init(job["messages"])[0]}
    for action in job["actions"]:
        output = {**env.step(action), "metrics": env.get_metrics()}
    Path(sys.argv[1]).write_text(json.dumps(output, default=str))
