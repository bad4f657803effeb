"""The learner's weights under backend=tinker. They stay at the service until the export."""

from pathlib import Path

from offbeat.launch.backends.tinker.learner import TinkerLearnerService
from offbeat.runtime.files import writing
from offbeat.weight_sync.learner_weights import LearnerWeights
from offbeat.weight_sync.rank_weights import Sent, Verify


class TinkerWeights(LearnerWeights):
    async def write(self, folder: Path, verify: Verify) -> list[Sent]:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        await self._call(self._peers, TinkerLearnerService.share_weights, str(folder))
        return []

    async def _write_model(self, folder: Path) -> None:
        await self._call(self._peers, TinkerLearnerService.download_weights, str(folder))
