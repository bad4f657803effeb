"""Catalogs, with real Ratel and real MCP servers."""

import asyncio
import csv
import datetime
import functools
import json
import random
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from offbeat import Catalog, ConfigError, Fact, MCPServer, Skill, Tool
from offbeat.rollout.catalog.functions import ToolLost
from offbeat.runtime import network
from tests.commands.test_eval import evaluate, last_text, shared_rows, tool_call  # noqa: F401
from tests.support import sample_agents
from tests.support.running import ROOT, Run, is_running, wait_until
from tests.support.tiny import make_embedding_model, make_scripted_model

SERVER = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
TOPICS = ["rain", "trains", "recipes", "shares", "stars", "chess", "tides", "flats"]
TOOLS = [Tool(f"t{n}", topic, lambda topic=topic: topic) for n, topic in enumerate(TOPICS)]


def user(text):
    return {"role": "user", "content": text}


def shown(message):
    return re.findall(r'^\{"name": "(\w+)"', message["content"], re.M)


@pytest.mark.parametrize("ranking", ["bm25", "semantic", "hybrid"])
def test_only_what_is_relevant_is_disclosed_and_only_once(ranking, tmp_path):
    embedding = make_embedding_model(tmp_path, [*TOPICS, "holiday"])
    skill = Skill("trip", "holiday", "Book early.", ["t7"])
    catalog = Catalog([*TOOLS, skill], ranking, top_k=1, embedding=str(embedding))
    first = catalog.disclose([user("rain rain holiday")])
    assert shown(first[0]) == ["t0", "t7"] and "Skill trip: Book early." in first[0]["content"]
    assert catalog.disclose(first) == first
    reply = {"role": "assistant", "content": "So?"}
    again = catalog.disclose([*first, reply, user("rain")])
    assert again == [*first, reply, user("rain")]
    assert shown(catalog.disclose([*again, reply, user("chess")])[-1]) == ["t5"]
    assert shown({"content": catalog.call("find_tools", '{"query": "tides"}')})[0] == "t6"
    assert catalog.call("use_tool", {"name": "t6"}) == catalog.call("t6", "{}") == "tides"
    assert catalog.call("use_tool", {"name": "t9"}) == "No tool is t9."
    assert catalog.call("t6", "{").startswith("JSONDecodeError")
    catalog.close()


def test_the_prefix_never_changes_and_a_relevant_fact_is_always_fresh():
    facts = [Fact("It is Monday.", always=True), Fact("The rain is warm.")]
    catalog, rng = Catalog([*TOOLS, *facts], top_k=2, fresh_chars=300), random.Random(0)
    messages, listed = [], catalog.tools
    for _ in range(200):
        topic, role = rng.choice(TOPICS), rng.choice(["user", "tool"])
        said = {"role": role, "content": f"{topic} {'.' * rng.randrange(120)}"}
        before, messages = messages, catalog.disclose([*messages, said])
        assert messages[:-1] == before and messages[-1]["content"].startswith(said["content"])
        text = "".join(message["content"] for message in messages)
        recent = text[: -len(messages[-1]["content"]) + len(said["content"]) or None][-320:]
        assert "It is Monday." in recent + messages[-1]["content"]
        assert topic != "rain" or "rain is warm" in recent + messages[-1]["content"]
        messages.append({"role": "assistant", "content": "Go on."})
    assert catalog.tools == listed
    assert sorted(name for m in messages for name in shown(m)) == [tool.name for tool in TOOLS]
    assert 20 < text.count("It is Monday.") < 100


def test_without_a_ranking_everything_is_shown_from_the_start():
    catalog = Catalog([*TOOLS, Fact("It is Monday."), Skill("s", "x", "Be brief.")], "none")
    assert [tool["function"]["name"] for tool in catalog.tools] == [tool.name for tool in TOOLS]
    (message,) = catalog.disclose([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
    assert "Skill s: Be brief.\nFact: It is Monday." in message["content"][1]["text"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([*TOOLS, Tool("t1", "other", print)], "Two tools are named t1"),
        ([Skill("s", "x", "y", ["gone"])], "The skill s names gone"),
        ([Tool("use_tool", "x", print)], "has a use_tool of its own"),
        (["search"], "'search' is no function"),
        ([MCPServer("m", "python server.py")], "a command as a list"),
        ([MCPServer("m", ["/no/such/program"])], "m doesn't answer: FileNotFoundError"),
        ([MCPServer("m", ["sleep", "60"], timeout_s=0.3)], "m doesn't answer"),
    ],
)
def test_mistakes_are_named(entries, message):
    with pytest.raises((ConfigError, ToolLost), match=message):
        Catalog(entries).call("any", {})


def test_an_mcp_server_that_dies_ends_the_episode_and_starts_again():
    catalog = Catalog([MCPServer("test", SERVER)], "none")
    (say,) = (tool["function"] for tool in catalog.tools if "say" in tool["function"]["name"])
    assert say["parameters"]["required"] == ["word"]
    assert catalog.call("test__say", {"word": "é"}) == "éé"
    assert "word" in catalog.call("test__say", {})
    first = int(catalog.call("test__process", {}))
    with pytest.raises(ToolLost, match="test is gone"):
        catalog.call("test__process", {"dies": True})
    second = psutil.Process(int(catalog.call("test__process", {})))
    assert second.pid != first
    catalog.close()
    wait_until(lambda: not is_running(second), 10, "the server to end")


@pytest.mark.slow
def test_a_slow_mcp_call_is_the_models_error_and_a_stuck_server_is_not():
    catalog = Catalog([MCPServer("test", SERVER, timeout_s=10)], "none")
    stuck = psutil.Process(int(catalog.call("test__process", {})))
    assert catalog.call("test__wait", {"blocks": False}).startswith("RequestTimeoutError")
    with pytest.raises(ToolLost, match="answered nothing"):
        catalog.call("test__wait", {"blocks": True})
    assert catalog.call("test__say", {"word": "a"}) == "aa"
    catalog.close()
    assert not is_running(stuck)


def test_functions_get_the_types_that_they_name():
    from pydantic import BaseModel

    class Place(BaseModel):
        x: int

    def plan(day: datetime.date, place: Place, file: Path, key: str, count: int = 1, **more):
        return {day: (place.x, file.suffix, key, count)}

    gate = asyncio.Semaphore(1)

    async def queue():
        async with gate:
            return await asyncio.sleep(0.01, "done")

    catalog = Catalog([functools.partial(plan, key="k"), queue], "none")
    assert [*catalog.tools[0]["function"]["parameters"]["properties"]] == [
        "day",
        "place",
        "file",
        "count",
    ]
    given = {"day": "2020-01-02", "place": {"x": 3}, "file": "a.txt", "count": "4"}
    assert catalog.call("plan", given) == "{datetime.date(2020, 1, 2): (3, '.txt', 'k', 4)}"
    assert catalog.call("plan", given | {"day": "soon"}).startswith("ValueError: day: ")
    with ThreadPoolExecutor(4) as pool:
        assert {*pool.map(catalog.call, ["queue"] * 4, [""] * 4)} == {"done"}


def test_a_request_counts_until_it_is_answered_and_a_search_brings_facts_too():
    catalog = Catalog([*TOOLS, Fact("It is Monday.", always=True)], fresh_chars=1)
    messages = catalog.disclose([user("rain"), user("chess"), {"role": "system", "content": "Go"}])
    assert sorted(shown(messages[-1])) == ["t0", "t5"] and catalog.disclose(messages) == messages
    found = {"role": "tool", "content": catalog.call("find_tools", {"query": "tides"})}
    messages = catalog.disclose([*messages, {"role": "assistant", "content": "." * 99}, found])
    assert shown(messages[-1]) == ["t6"] and "Monday" in messages[-1]["content"]


def test_an_mcp_server_at_a_url():
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(holder.getsockname()) == 0

    with network.reserve_port() as holder:
        server = subprocess.Popen([*SERVER, str(holder.getsockname()[1])])
        try:
            wait_until(listens, 60, "the server")
            catalog = Catalog([MCPServer("far", url=f"{network.url_of(holder)}/mcp")])
            assert (
                catalog.call("use_tool", {"name": "far__say", "arguments": {"word": "a"}}) == "aa"
            )
        finally:
            server.kill()
            server.wait()
    for _ in range(2):
        with pytest.raises(ToolLost):
            catalog.call("far__say", {"word": "a"})
    catalog.close()


def mcp_servers_in(folder):
    """Those of the run that was started in this folder."""
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(folder) and SERVER[1] in (process.info["cmdline"] or ())
    ]


def test_an_agent_with_an_mcp_server_trains_on_one_sequence_an_episode(tmp_path, tasks_file, warm):
    from transformers import AutoTokenizer

    call = '<tool_call>{"name":"use_tool","arguments":{"name":"test__say","arguments":{"word":"'
    model = make_scripted_model(tmp_path / "model", [[call], "bcDE", ['"}}}</tool_call>']])
    agents = ROOT / "tests/support/sample_agents.py"
    settings = ("agent=react", f"harness.tools={agents}:CATALOG", "harness.catalog=bm25")
    settings += (f"reward={agents}:lower_case_results", "train.steps=2", "train.lr=1e-4")
    settings += ("rollout.max_turns=3", "rollout.max_new_tokens=100")
    with Run(tmp_path, model, tasks_file, *settings, launcher=warm) as run:
        run.wait_for_step(1)
        servers = mcp_servers_in(tmp_path)
        run.finish()
    assert servers
    wait_until(lambda: not any(map(is_running, servers)), 10, "the MCP server to end")
    run.assert_whole(steps=2, max_lag=1)
    tokenizer, saved = AutoTokenizer.from_pretrained(model), 0

    def listing(ranking):
        catalog = Catalog(sample_agents.CATALOG, ranking)
        lines = [json.dumps(tool["function"]) for tool in catalog.tools]
        catalog.close()
        return "\n".join(lines)

    spared = len(listing("none") + "\nFact: Echoes repeat.") - len(listing("bm25"))
    for episode in run.episodes(1):
        (sequence,) = episode["sequences"]
        text = tokenizer.decode(sequence["tokens"])
        assert episode["turns"] == 3 and sum(sequence["loss_mask"]) == 3 * 4
        assert len(re.findall(r"<tool_response>\n(\w)\1", text)) == 2
        opening, later = re.findall(r"<catalog>\n.*?\n</catalog>", text, re.S)
        assert "test__say" in opening and "spare" not in text and "Echoes repeat." in later
        saved += 3 * spared - 3 * len(opening) - 2 * len(later)  # a token is a character here
    assert run.metrics[0]["tokens/saved"] == saved > 0
    assert all(line["mismatch/kl"] < 1e-3 and line["grad_norm"] > 0 for line in run.metrics)


def test_the_shop_example_and_an_agent_without_tools(evaluate, tmp_path):  # noqa: F811
    def write(asked):
        if len(asked["messages"]) > 1:
            return last_text(asked)
        return tool_call("use_tool", name="warehouse__stock", arguments={"item": "rug"})

    rows = [{"prompt": "Write me a quote.", "answer": "12"}]
    settings = (f"harness.tools={ROOT}/examples/shop.py:CATALOG", "harness.catalog=bm25")
    assert evaluate(write, rows, "agent=react", "reward=number", *settings)["score"] == 1
    opening = evaluate.model.requests[0]["messages"][0]
    assert shown(opening) == ["price", "warehouse__stock"]
    assert all(part in opening["content"] for part in ("Check the stock", "20%", "euros"))

    refusal = evaluate(write, rows, "agent=chat", "reward=number", *settings, code=2, folder="b")
    assert "agent=chat takes skills and facts" in refusal
    (tmp_path / "notes.py").write_text("import offbeat\nNOTES = [offbeat.Fact('A quote is 12')]")
    settings = (f"harness.tools={tmp_path}/notes.py:NOTES", "harness.catalog=bm25", "agent=chat")
    assert evaluate(last_text, rows, "reward=number", *settings, folder="c")["score"] == 1


def test_bm25_finds_metatools_tools():
    path, rows = shared_rows("tool_retrieval/tools.jsonl")
    catalog = Catalog([Tool(row["name"], row["description"], print) for row in rows])
    with path.with_name("queries.csv").open() as file:
        hits = [
            f'{{"name": "{row["tool"]}",' in catalog.disclose([user(row["query"])])[0]["content"]
            for row in csv.DictReader(file)
        ]
    assert sum(hits) / len(hits) >= 0.63
