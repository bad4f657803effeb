"""Parts of a made-up chat. What a chat template makes of them shows how it writes real ones."""

from typing import Any

from offbeat.rollout.data.messages import Json

NAME, OTHER_NAME, ID = "samplefunction", "otherfunction", "sampleid0"
KEY, VALUE, LAST_KEY, LAST_VALUE = "firstkey", "firstvalue", "lastkey", "lastvalue"
ARGUMENTS = {KEY: VALUE, LAST_KEY: LAST_VALUE}
ANSWER, THOUGHT, DESCRIPTION = "sampleanswer", "samplethought", "sampledescription"

QUESTION = {"role": "user", "content": "samplequestion"}
RESULT = {"role": "tool", "tool_call_id": ID, "content": "sampleresult"}
_PARAMETERS = {
    "type": "object",
    "properties": {KEY: {"type": "string", "description": "The first."}},
    "required": [KEY],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS},
    }
    for name in (NAME, OTHER_NAME)
]


def call(name: str, arguments: Json, id: str = ID) -> Json:
    function = {"name": name, "arguments": arguments}
    return ({"id": id} if id else {}) | {"type": "function", "function": function}


def reply(content: str = ANSWER, *calls: Json, **more: Any) -> Json:
    listed = {"tool_calls": [*calls]} if calls else {}
    return {"role": "assistant", "content": content, **listed, **more}
