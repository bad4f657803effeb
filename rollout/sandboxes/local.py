"""Sandboxes made by bubblewrap from this node's own system folders."""

import sys
from pathlib import Path

from offbeat.configs.errors import ConfigError
from offbeat.configs.sections.sandbox import SandboxConfig
from offbeat.rollout.sandboxes import host, supervised
from offbeat.rollout.sandboxes.interface import LiveSandbox, SandboxKind

SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
ETC = ("alternatives", "ld.so.cache", "ssl/certs", "os-release", "protocols", "services", "java*")
FILES = {
    "/etc/passwd": b"sandbox:x:1000:1000::/home/sandbox:/bin/sh\n",
    "/etc/group": b"sandbox:x:1000:\n",
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
}


class Local(SandboxKind):
    """Creates the sandboxes of `sandbox.kind=local`."""

    advice = (
        "It needs bubblewrap 0.8 or later (`apt install bubblewrap`, or conda-forge's) and user "
        "namespaces, which Docker's default profile and Ubuntu's AppArmor rules deny. Allow them, "
        "or set another sandbox.kind."
    )

    def __init__(self, config: SandboxConfig, gateway: Path | None) -> None:
        super().__init__(config, gateway)
        bwrap, mounts = host.program("bwrap", self.advice), host.mounts(config)
        pythons = [*host.installation(Path(sys.base_prefix)), *host.interpreters(config)]
        host_paths = host.outermost([*mounts, *pythons])
        options = ["--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1"]
        options += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox"]
        # All files share one tmpfs, which bounds them and ends with the last process.
        options += ["--size", str(config.disk_mb << 20), "--tmpfs", "/", "--proc", "/proc"]
        options += ["--dev", "/dev", "--size", str(min(config.disk_mb, 64) << 20)]
        options += ["--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
        for folder in ("/var/tmp", "/home/sandbox"):
            options += ["--dir", folder]
        for path in (Path("/", name) for name in SYSTEM):
            if path.is_symlink():
                options += ["--symlink", str(path.readlink()), str(path)]
            elif path.exists():
                options += ["--ro-bind", str(path), str(path)]
        for path in [*(path for name in ETC for path in Path("/etc").glob(name)), *host_paths]:
            options += ["--ro-bind", str(path), str(path)]
        script = "/.offbeat/inside.py"
        options += ["--tmpfs", "/.offbeat", "--ro-bind", str(supervised.SCRIPT), script]
        for name in ("python", "python3"):
            options += ["--symlink", str(host.PYTHON), f"/.offbeat/bin/{name}"]
        options += ["--remount-ro", "/.offbeat", "--chdir", "/"]
        self._command = [
            *host.without_root([Path(bwrap), supervised.SCRIPT, *host_paths]),
            *(bwrap, *options, "--", str(host.PYTHON), *supervised.arguments(config, script)),
        ]
        programs = [f"{mount}/bin" for mount in mounts if (mount / "bin").is_dir()]
        programs += ["/.offbeat/bin", "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
        self._env = {"PATH": ":".join(programs), "HOME": "/home/sandbox", "LANG": "C.UTF-8"}

    def choose(self, image: str | None) -> str:
        if image or self.config.image:
            source = "A task has the image" if image else "sandbox.image is"
            raise ConfigError(
                f"{source} {image or self.config.image!r}, but sandbox.kind=local has no images. "
                "Use apptainer, docker, daytona or modal, or remove the image."
            )
        return ""

    async def create(self, image: str) -> LiveSandbox:
        sandbox = await supervised.spawn(self._command, self._env, self.gateway)
        try:
            for path, text in FILES.items():
                await sandbox.write(path, text)
        except BaseException:
            await sandbox.close()
            raise
        return sandbox
