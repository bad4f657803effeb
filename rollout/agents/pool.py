"""The pool of processes that run an actor's agent."""

from offbeat.rollout.agents.worker import AgentCall, AgentResult
from offbeat.rollout.workers.handle import Worker, WorkerLost, WorkerPool
from offbeat.rollout.workers.protocol import WorkerSetup


class AgentPool(WorkerPool[AgentResult]):
    """Runs episodes in one shared process, or alone if they may have crashed it before."""

    def __init__(self, setup: WorkerSetup) -> None:
        super().__init__("agent", AgentResult, setup)
        self._timeout_s = setup.config.rollout.timeout_s
        self._retired: set[Worker[AgentResult]] = set()

    async def together(self, call: AgentCall) -> AgentResult:
        """Runs in the shared process. Raises WorkerLost, perhaps by another episode's fault."""
        worker = await self._shared_worker()
        try:
            (ending,) = (await worker.call([call], self._timeout_s)).results
            if ending.timed_out and worker is self._shared:  # its thread may run on
                self._shared = None
                self._retired.add(worker)
            return ending
        except TimeoutError:
            raise WorkerLost("an agent blocked the event loop past rollout.timeout_s") from None
        finally:
            if worker in self._retired and worker.is_idle:
                self._retired.remove(worker)
                await worker.close()

    async def alone(self, call: AgentCall) -> AgentResult:
        async with self._own_workers:
            worker = await self._new_worker()
            try:
                return (await worker.call([call], self._timeout_s)).results[0]
            except TimeoutError:
                return AgentResult(timed_out=True)
            finally:
                await worker.close()

    async def close(self) -> None:
        for worker in filter(None, [self._shared, *self._retired]):
            await worker.close()
