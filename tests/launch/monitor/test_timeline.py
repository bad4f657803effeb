"""Idle shares and the trace, on a clock that the tests set."""

import json
import random
import time

import pytest

from offbeat.launch.monitor.timeline import Timeline
from offbeat.rollout.busy import OpenRequests, length, union
from offbeat.runtime.trace import Trace


@pytest.fixture
def at(monkeypatch):
    def set_clock(seconds):
        monkeypatch.setattr(time, "monotonic", lambda: seconds)

    set_clock(0)
    return set_clock


def test_a_union_covers_each_moment_once():
    for seed in range(300):
        rng = random.Random(seed)
        spans = [sorted(rng.choices(range(30), k=2)) for _ in range(rng.randrange(8))]
        covered = {moment for a, b in spans for moment in range(a, b) if 5 <= moment < 25}
        assert length(union(spans, (5, 25))) == len(covered)


def test_a_worked_step(at):
    timeline, first, second = Timeline(Trace(None)), OpenRequests(), OpenRequests()
    for moment, change in enumerate([first.open, second.open, first.close], 1):
        at(moment)
        change("engine-0")
    at(5)
    timeline.was_paused("engine-0", since=4)
    with timeline.phase("update"):
        at(9)
    at(10)
    for actor in (first, second):
        timeline.had_requests(actor.take_spans())
    timeline.measure_engines(["engine-0", "engine-1"], end=10)
    counts = {"step": 1, "tokens/total": 500, "tokens/trained": 70, "tokens/masked": 30}
    line = timeline.end_step(counts, seconds_at_peak=1)
    # One engine works from 1 to 10 but for the pause, and the other never.
    assert (line["idle/engines"], line["idle/learner"], line["speed/mfu"]) == (0.6, 0.6, 0.25)
    assert (line["speed/tokens_per_s"], line["speed/sampled_tokens_per_s"]) == (50, 10)
    at(12)
    second.close("engine-0")
    at(14)
    assert second.take_spans() == {"engine-0": [(-4, -2)]}


def test_a_trace_is_whole_after_each_step_and_outlasts_a_restart(tmp_path):
    path = tmp_path / "trace.json"
    for _ in range(2):
        trace = Trace(path)
        for step in (1, 2):
            trace.span('a "lane"', "step", step, step + 0.5)
            trace.flush()
            spans = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
            assert [span["dur"] for span in spans] == [500_000] * step
    assert json.loads((tmp_path / "trace-1.json").read_text())[0]["args"] == {"name": 'a "lane"'}
