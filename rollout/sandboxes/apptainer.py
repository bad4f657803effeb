"""Sandboxes made by Apptainer from an image on this node."""

import os
from pathlib import Path

from offbeat.configs.errors import ConfigError
from offbeat.configs.paths import user_path
from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.rollout.sandboxes import host, supervised
from offbeat.rollout.sandboxes.interface import LiveSandbox, SandboxKind

OPTIONS = (
    *("--containall", "--no-init", "--no-eval", "--writable-tmpfs", "--net", "--network=none"),
    *("--no-mount=home,cwd,tmp,hostfs,bind-paths", "--pwd=/", "--home=/tmp"),
)


class Apptainer(SandboxKind):
    """Creates the sandboxes of `sandbox.kind=apptainer`."""

    advice = "Check that `apptainer exec --containall --net --network none IMAGE true` works here."

    def __init__(self, config: SandboxConfig, gateway: Path | None) -> None:
        super().__init__(config, gateway)
        self._program = Path(host.program("apptainer", "Install it, or load its module."))
        self._binds, self._supervisor = host.supervisor_in_image(config)
        if odd := [path for path, _ in self._binds if {",", ":"} & {*str(path)}]:
            raise ConfigError(f"Apptainer can't mount {odd[0]}. Use a path without `,` or `:`.")

    def choose(self, image: str | None) -> str:
        path = user_path(super().choose(image))
        if not path.exists():
            raise ConfigError(
                f"The image {path} does not exist. sandbox.kind=apptainer takes a .sif file or a "
                "folder on each node: make one with `apptainer pull` or `apptainer build`."
            )
        return str(path.resolve())

    async def create(self, image: str) -> LiveSandbox:
        binds = [f"--bind={source}:{target}:ro" for source, target in self._binds]
        command = [
            *host.without_root([self._program.parent.parent, Path(image), *dict(self._binds)]),
            *(str(self._program), "--silent", "exec", *OPTIONS, *binds, image, *self._supervisor),
        ]
        # Other variables, such as APPTAINER_BIND, could open the sandbox.
        env = {key: os.environ[key] for key in ("PATH", "APPTAINER_TMPDIR") if key in os.environ}
        return await supervised.spawn(command, env, self.gateway, passes_signals=True)
