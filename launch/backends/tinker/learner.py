"""The learner's process under backend=tinker. It computes losses, and the service all else.

The controller imports this module for its signatures, so the SDK is imported only inside methods.
"""

import asyncio
import contextlib
import secrets
import shutil
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from offbeat.configs.errors import ConfigError, RunError
from offbeat.launch.backends.tinker import state_files
from offbeat.launch.roles.learner import LearnerService, Position
from offbeat.launch.storage import checkpoints
from offbeat.launch.storage.run_folder import RunFolder
from offbeat.runtime.files import write_whole, writing
from offbeat.runtime.rpc import remote
from offbeat.runtime.service import main

T = TypeVar("T")

_LEFTOVER_TTL_S = 86_400  # of weights that only this run needs, in case it can't delete them


class TinkerLearnerService(LearnerService):
    def _start(self, store: tuple[str, int], rank: int, size: int, gpu: int) -> Position:
        import tinker

        from offbeat.trainer.hosted.tinker import TinkerModels

        spec = self._spec
        saved = state_files.read(Path(spec.checkpoint)) if spec.checkpoint else None
        with _as_ours(ConfigError, "The service can't start the run"):
            self._service, self._rest = tinker.ServiceClient(), tinker.RestClient()
            models = TinkerModels(self._service, spec.architecture, spec.config, saved)
        self._trained = models
        self._client: tinker.TrainingClient = models.policy.client
        self._folder = RunFolder.named(spec.config.run.dir)
        return Position(0, 0, 0, 0)

    async def _compute(self, function: Callable[..., T], *args: Any) -> T:
        """A service that has forgotten the run gives other errors, after which the run restarts."""
        import tinker

        try:
            return await super()._compute(function, *args)
        except tinker.RequestFailedError as error:
            if error.category != "user":
                raise
            raise RunError(f"The service refused a request. {error}") from None

    @remote
    async def snapshot(self, copy: bool) -> None:
        self._saving = self._client.save_state(_new_name("state"))

    @remote
    async def write_snapshot(self, folder: str) -> None:
        """States whose checkpoints the run has pruned since are deleted here."""
        path = (await self._saving).path
        await self._delete_pruned_states(newest={path})
        state_files.write(Path(folder), path)

    @remote
    async def share_weights(self, folder: str) -> None:
        """For the engine, which deletes them when it unloads them."""
        saved = await self._client.save_weights_for_sampler(_new_name("sampler"), _LEFTOVER_TTL_S)
        state_files.write(Path(folder), saved.path)

    @remote
    async def download_weights(self, folder: str) -> None:
        """The run's last call, so it ends the session."""
        with _as_ours(RunError, "The service can't export the adapter"):
            saved = await self._client.save_weights_external(_new_name("model"), _LEFTOVER_TTL_S)
            urls = (await self._rest.get_external_weights_urls(saved.path)).urls
        for name, url in urls.items():
            await asyncio.to_thread(self._download, url, Path(folder), name)
        await self._delete({saved.path})
        await self._delete_pruned_states(newest=set())
        await self._service.close("success")

    def _download(self, url: str, folder: Path, name: str) -> None:
        target = (folder / name).resolve()
        if not (target.is_relative_to(folder.resolve()) and url.startswith(("http:", "https:"))):
            raise RunError(f"The service's export has a file that is not safe: {name!r:.200}.")
        with writing(target), urllib.request.urlopen(url, timeout=self._timeout_s) as source:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(source, file)
            if source.length:
                raise RunError(f"The download of {name!r:.200} broke off.")

    async def _delete_pruned_states(self, newest: set[str]) -> None:
        """The list of those at the service is a file, so that a resumed run deletes them too."""
        listed = self._folder.checkpoints / state_files.STATES_FILE
        known = set(listed.read_text().split()) if listed.exists() else set()
        kept = {state_files.read(saved.learner) for saved in checkpoints.saved(self._folder)}
        await self._delete(known - kept)
        if known or newest:
            write_whole(listed, "\n".join(sorted((known & kept) | newest)).encode())

    async def _delete(self, paths: set[str]) -> None:
        import tinker

        for path in paths:
            with contextlib.suppress(tinker.TinkerError):
                await self._rest.delete_checkpoint_from_tinker_path(path)


def _new_name(kind: str) -> str:
    return f"offbeat-{kind}-{secrets.token_hex(6)}"


@contextlib.contextmanager
def _as_ours(kind: type[Exception], what: str) -> Iterator[None]:
    import tinker

    try:
        yield
    except (tinker.TinkerError, ValueError) as error:
        raise kind(f"{what}. {error}") from None


if __name__ == "__main__":
    main(TinkerLearnerService)
