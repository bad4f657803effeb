"""SGLang on a GPU of the learner's: what it is told to take, and what the checks count."""

import re

import pytest

from offbeat.configs.compose import compose
from offbeat.configs.errors import ConfigError
from offbeat.launch.backends.engine_commands import engine_command
from offbeat.launch.job import EngineSite, Job
from offbeat.launch.placement.devices import place
from offbeat.launch.placement.memory import cache_bytes, check_memory
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.host import HostInfo
from offbeat.runtime.machine import Machine
from tests.support.published import architecture

GB, BF16 = 10**9, 2
COLOCATED = "engine.colocate=true staleness.max_lag=0"


def on_gpus(gpus, folder, size, overrides):
    name = f"Qwen/Qwen3-{size}"
    config = compose([f"model.path={name}", "data.train=d", "engine=sglang", *overrides.split()])
    return config, architecture(name, folder), place(config, [Machine(gpus, 8)])


# Qwen3-8B has 8.19 billion parameters. At TP2 a rank has half, at 18 bytes each: 74 GB.
@pytest.mark.parametrize(
    ("size", "overrides", "message", "cure"),
    [
        ("8B", "parallel.tp=2", "74 GB before activations, and has 56 beside SGLang", COLOCATED),
        (
            "32B",
            "lora.rank=8 parallel.tp=2 engine.tp=2",
            "which is 24 GB, and its weights need 33",
            "engine.args=--mem-fraction-static=0.5",
        ),
    ],
)
def test_each_must_fit_its_own_part(tmp_path, size, overrides, message, cure):
    with pytest.raises(ConfigError, match=re.escape(message)):
        check_memory(*on_gpus(2, tmp_path, size, overrides), BF16, 80 * GB)
    check_memory(*on_gpus(2, tmp_path, size, f"{overrides} {cure}"), BF16, 80 * GB)
    check_memory(*on_gpus(4, tmp_path, size, overrides), BF16, 80 * GB)


@pytest.mark.parametrize(
    ("overrides", "share"),
    [("", 0.3), (COLOCATED, 0.7), ("engine.args=[--mem-fraction-static,.45]", 0.45)],
)
def test_the_cache_is_counted_from_the_share_that_sglang_is_given(tmp_path, overrides, share):
    config, model, placement = on_gpus(1, tmp_path, "8B", f"lora.rank=8 {overrides}")
    job = Job(config, None, RunFolder(tmp_path), tmp_path, model, "bfloat16", placement, None, [])
    site = EngineSite(HostInfo("node", "127.0.0.1", ["0"], str(tmp_path)), port=1)
    command, env = engine_command(job, 0, site)
    assert float(command[command.index("--mem-fraction-static") + 1]) == share
    assert env["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] == "0"
    assert float(command[command.index("--watchdog-timeout") + 1]) == config.run.timeout_s
    cache = cache_bytes(config, model, BF16, 80 * GB, learner=17 * GB)
    assert cache == pytest.approx((share * 80 - 16.38) * GB, rel=1e-3)
