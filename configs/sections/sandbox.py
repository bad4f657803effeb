"""The `sandbox` section: where model-written code runs."""

from typing import Annotated, Literal

from msgspec import Meta, field

from offbeat.configs.sections.base import Seconds, Section, Text


class SandboxConfig(Section, frozen=True):
    kind: Literal["local", "apptainer", "docker", "daytona", "modal"] = "local"
    """Or `apptainer`, `docker`, `daytona` or `modal`."""
    image: Text | None = None
    """For rows without a `sandbox_image`."""
    mounts: list[Text] = field(default_factory=list)
    """Files and folders of the node to show, read-only."""
    timeout_s: Seconds = 30.0
    """For one command."""
    memory_mb: Annotated[int, Meta(ge=32, le=2**24)] = 2048
    """For all of a sandbox's processes."""
    disk_mb: Annotated[int, Meta(ge=1, le=2**24)] = 1024
    """For its files."""
    processes: Annotated[int, Meta(ge=8, le=65536)] = 128
    """With their threads."""
    output_kb: Annotated[int, Meta(ge=1, le=16384)] = 64
    """For each of a command's streams."""
    warm: Annotated[int, Meta(ge=0, le=4096)] = 2
    """Sandboxes that each actor keeps ready."""
    max_per_node: Annotated[int, Meta(ge=1, le=65536)] = 32
    """More episodes wait."""
