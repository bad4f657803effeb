"""What a cluster's nodes meet, and two nodes on one machine can't show."""

import contextlib

import pytest

from offbeat.configs.compose import compose
from offbeat.configs.errors import RunError
from offbeat.launch.launchers import ray_node, slurm_job
from offbeat.runtime import network
from offbeat.runtime.machine import Machine

# For a Ray that gives up on its first starts. It counts them in a file.
RAY_STAND_IN = """
import os, pathlib, time
starts = pathlib.Path({path!r})
starts.write_text(starts.read_text() + "x")
assert len(starts.read_text()) > {failures}, "timed out during startup"
pathlib.Path(os.environ["HOME"], "ray_current_cluster").touch()
time.sleep(600)
"""


@pytest.fixture
def slow_ray(tmp_path, monkeypatch):
    def install(failures):
        (starts := tmp_path / "starts").touch()
        code = RAY_STAND_IN.format(path=str(starts), failures=failures)
        monkeypatch.setattr(ray_node, "_RAY_COMMAND", code)
        return starts

    return install


def test_a_ray_that_gives_up_is_started_again(slow_ray):
    starts = slow_ray(failures=2)
    with ray_node.running("127.0.0.1", Machine(0, 1)) as node:
        assert node.process.poll() is None
    assert starts.read_text() == "xxx"


def test_the_third_failure_is_reported(slow_ray):
    starts = slow_ray(failures=9)
    with pytest.raises(RunError, match="timed out during startup"), contextlib.ExitStack() as stack:
        stack.enter_context(ray_node.running("127.0.0.1", Machine(0, 1)))
    assert starts.read_text() == "xxx"


def test_a_node_stops_trying_once_the_job_is_over(slow_ray):
    starts = slow_ray(failures=9)
    joining = ray_node.running("127.0.0.1", Machine(0, 1), is_over=lambda: bool(starts.read_text()))
    with pytest.raises(RunError, match="The job ended"), joining:
        pass
    assert starts.read_text() == "x"


@pytest.mark.parametrize(
    ("nodes", "last"),
    [("a,b", "b"), ("n[01-16]", "n16"), ("a1,g-[3,07-09,12]", "g-12"), ("r[1-2]n[1-4]", "r2n4")],
)
def test_a_head_named_by_a_loopback_alias_listens_towards_its_peers(
    tmp_path, monkeypatch, nodes, last
):
    """Stand-ins give the name service, the routes and Ray. No socket is opened."""
    monkeypatch.setenv("SLURM_NNODES", "2")
    monkeypatch.setenv("SLURM_JOB_NODELIST", nodes)
    monkeypatch.setattr(slurm_job.socket, "gethostbyname", lambda name: "127.0.1.1")
    monkeypatch.setattr(network, "address_towards", {last: "192.0.2.1"}.__getitem__)

    def running(address, *_, **__):
        return contextlib.nullcontext(ray_node.RayNode(f"{address}:1", None, None))

    monkeypatch.setattr(ray_node, "running", running)
    head = slurm_job.SlurmHead(tmp_path / "meeting", compose(["model.path=m", "data.train=d"]))
    with contextlib.ExitStack() as stack:
        assert head.start(stack, "token") == "192.0.2.1:1"
