"""Spreading groups over engines."""

import asyncio
import random

from offbeat.rollout.engines.pool import EnginePool


def test_the_pool_balances_keeps_its_cap_and_serves_in_order():
    async def run(rng):
        pool, started = EnginePool(max_episodes=8), []
        pool.use(range(3))

        async def use(index, episodes):
            async with pool.reserve(episodes) as engine:
                started.append((index, engine))
                assert pool.loads[engine] <= max(8, episodes)
                for _ in range(rng.randrange(1, 10)):
                    await asyncio.sleep(0)

        users = [asyncio.create_task(use(index, rng.choice([1, 4, 20]))) for index in range(40)]
        await asyncio.sleep(0)
        users.pop(rng.randrange(10, 40)).cancel()
        await asyncio.gather(*users)
        assert [engine for _, engine in started[:3]] == [0, 1, 2]
        assert started == sorted(started) and not any(pool.loads.values())

    for seed in range(100):
        asyncio.run(run(random.Random(seed)))
