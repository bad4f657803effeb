"""Check an evaluation, run the tasks that its folder lacks, and score it."""

import asyncio
import contextlib
import functools
import hashlib
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from offbeat.configs.data_sets import eval_sources
from offbeat.configs.errors import ConfigError, RunError
from offbeat.configs.rules import changed, check_eval_rules
from offbeat.configs.schema import Config
from offbeat.configs.sections.lora import LoraConfig
from offbeat.configs.sections.parallel import ParallelConfig
from offbeat.evaluation import models
from offbeat.evaluation.models import Weights
from offbeat.evaluation.scores import Scores, score
from offbeat.evaluation.store import ROWS, Outcome, Store
from offbeat.evaluation.tally import Tally
from offbeat.evaluation.transcripts import as_attempt, write_transcripts
from offbeat.launch.control.evaluation import eval_job
from offbeat.launch.storage import digests
from offbeat.launch.storage.claim import claimed, logging_to
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.rollout import files_read
from offbeat.rollout.actor import Actor, GroupJob
from offbeat.rollout.actor_resources import start_resources
from offbeat.rollout.data.dataset import Dataset, TaskLimits, load_dataset, rows_digest
from offbeat.rollout.engines.client import BASE_WEIGHTS, EngineClient, new_session
from offbeat.rollout.gateway.remote import RemoteModel
from offbeat.rollout.named_code import check_names, user_files
from offbeat.rollout.rewards.spec import check_task
from offbeat.runtime.files import write_report
from offbeat.runtime.stop import Stop

_EPISODES_AT_A_URL = 32  # at once, unless engine.max_episodes is set

Pending = list[tuple[str, GroupJob]]  # with the set's name


def evaluate(config: Config, say: Callable[[str], None], stop: Stop) -> Scores:
    """Raises Stopped after a signal. Each finished task is on disk by then."""
    check_eval_rules(config)
    store = Store(folder := RunFolder.named(config.run.dir))
    config = _for_evaluation(config, folder)
    check_names(config)
    store.check_usable()
    with claimed(folder, say), contextlib.ExitStack() as stack:
        shutil.rmtree(folder.scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
        with stop.reacting(stop.check):
            weights = None if config.model.url else models.check_weights(config, folder)
            dataset = weights.dataset if weights else _unmeasured_dataset(config)
        store.open(config, _inputs(config, dataset, weights))
        stack.enter_context(logging_to(folder.log("evaluation")))
        done = {(o.set, o.index) for o in store.read() if not o.summary.failures}
        pending = [
            (name, eval_job(config, name, index, task))
            for name, tasks in dataset.eval_sets.items()
            for index, task in enumerate(tasks)
            if (name, index) not in done
        ]
        if dataset.skipped:
            say(f"Skipped {dataset.skipped:,} rows over data.max_prompt_tokens.")
        say(f"{len(pending):,} tasks to run, {len(done):,} done already, in {folder.path}")
        stack.callback(lambda: write_transcripts(store.transcripts, store.read()))
        if pending:
            tally = Tally(config, len(done), len(done) + len(pending), say)
            with contextlib.suppress(asyncio.CancelledError):
                asyncio.run(_run(config, weights, pending, store, tally, stop))
            stop.check()
        model = weights.name if weights else config.model.path or ""
        scores = score(store.read(), config.eval, str(folder.path), model)
        write_report(folder.result, scores)
        return scores


def _for_evaluation(config: Config, folder: RunFolder) -> Config:
    """A training job's config serves as it is."""
    data = config.data
    if not data.eval_fraction:
        unused = {*data.weights, *(data.train if isinstance(data.train, dict) else ())}
        unused -= eval_sources(data).keys()
        rewards = {name: reward for name, reward in data.rewards.items() if name not in unused}
        data = replace(data, train=None, weights={}, rewards=rewards)
    budget = config.eval.max_new_tokens or config.rollout.max_new_tokens
    return replace(
        config,
        data=replace(data, replay=None),
        rollout=replace(config.rollout, max_new_tokens=budget),
        run=replace(config.run, dir=str(folder.path)),
        engine=replace(config.engine, colocate=False),
        train=replace(config.train, replay_routing=False),
        parallel=ParallelConfig(),
        lora=LoraConfig(),
    )


def _unmeasured_dataset(config: Config) -> Dataset:
    check, has_agent = functools.partial(check_task, config), config.has_agent
    return load_dataset(
        config.data, None, TaskLimits(sys.maxsize, 0, 0, check, has_agent=has_agent)
    )


def _inputs(config: Config, dataset: Dataset, weights: Weights | None) -> dict[str, str]:
    """Digests of what the config names only by path, under the words that an error has for it."""
    tasks = (task for tasks in dataset.eval_sets.values() for task in tasks)
    code = b"".join(file.read_bytes() for file in user_files(config))
    inputs = {
        ROWS: rows_digest(tasks),
        "your code": hashlib.sha256(code).hexdigest(),
        "the weights": hashlib.sha256(weights.identity.encode() if weights else b"").hexdigest(),
    }
    if weights:
        folder = weights.job.model_dir
        inputs[digests.BASE_WEIGHTS] = digests.of_weights(folder, weights.job.architecture)
        inputs["config.json of model.path"] = files_read.digest(folder / "config.json")
        inputs |= digests.of_tokenizer(folder)
    return inputs


async def _run(
    config: Config,
    weights: Weights | None,
    pending: Pending,
    store: Store,
    tally: Tally,
    stop: Stop,
) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(stop.reacting(lambda: loop.call_soon_threadsafe(task.cancel)))
        resources = await stack.enter_async_context(
            start_resources(config, None, secrets.token_hex(8))
        )
        session = await stack.enter_async_context(new_session())
        at_once = config.engine.max_episodes
        servers: Sequence[EngineClient | RemoteModel]
        if weights:
            servers = await stack.enter_async_context(models.engines(weights.job, session))
        else:
            servers = [models.remote(config.model, pending[0][1].sampling, session)]
            at_once = at_once if changed(config.engine, "max_episodes") else _EPISODES_AT_A_URL
        speaker = weights.speaker() if weights else None
        prompter = speaker.prompter if speaker else None
        actor = Actor(config, resources, speaker)

        async def work(
            server: EngineClient | RemoteModel, jobs: Iterator[tuple[str, GroupJob]]
        ) -> None:
            for name, job in jobs:
                job = replace(job, adapter=BASE_WEIGHTS, for_reading=True)
                job = replace(job, prefill_first=config.engine.kind == "sglang")
                group, summary = await actor.run_group(job, server)
                attempts = [as_attempt(e, prompter) for e in group.episodes]
                store.add(Outcome(name, job.group_id, summary, attempts))
                tally.add(summary.failures)

        jobs, lanes = iter(pending), max(1, at_once // config.eval.samples_per_prompt)
        try:
            async with asyncio.TaskGroup() as workers:
                for server in [*servers] * min(lanes, len(pending)):
                    workers.create_task(work(server, jobs))
        except* (RunError, ConfigError) as errors:
            raise errors.exceptions[0] from None
