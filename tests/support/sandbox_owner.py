"""Another actor: fills the cap, runs a command, prints its result and waits to be killed."""

import asyncio
import sys

import msgspec

from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.rollout.sandboxes.pool import SandboxPool


async def main(settings: str, run_id: str, *commands: str) -> None:
    pool = SandboxPool(msgspec.json.decode(settings, type=SandboxConfig), None, run_id)
    await pool.start()
    if commands:
        async with pool.take(None) as sandbox:
            results = [await sandbox.run(command, 30, {}) for command in commands]
            print(msgspec.json.encode(results).decode(), flush=True)
            await sandbox.run("sleep 60", 60, {})
    else:
        await asyncio.sleep(0.2)  # the warm ones take their slots
        print("[]", flush=True)
        await asyncio.sleep(60)


asyncio.run(main(*sys.argv[1:]))
