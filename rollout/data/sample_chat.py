"""A made-up chat with recognisable words. Rendering it shows how a template writes real chats."""

from typing import Any

from offbeat.rollout.data.messages import Json

NAME, OTHER_NAME, ID = "samplefunction", "otherfunction", "sampleid0"
KEY, VALUE, LAST_KEY, LAST_VALUE = "firstkey", "firstvalue", "lastkey", "lastvalue"
ARGUMENTS = {KEY: VALUE, LAST_KEY: LAST_VALUE}
ANSWER, THOUGHT, DESCRIPTION = "sampleanswer", "samplethought", "sampledescription"

QUESTION = {"role": "user", "content": "samplequestion"}
RESULT = {"role": "tool", "tool_call_id": ID, "content": "sampleresult"}
_PROPERTIES = {KEY: {"type": "string", "description": "The first."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEY]}
_FUNCTION = {"description": DESCRIPTION, "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": {"name": n} | _FUNCTION} for n in (NAME, OTHER_NAME)]


def call(name: str, arguments: Json, id: str = ID) -> Json:
    function = {"name": name, "arguments": arguments}
    return ({"id": id} if id else {}) | {"type": "function", "function": function}


def reply(content: str = ANSWER, *calls: Json, **more: Any) -> Json:
    listed = {"tool_calls": [*calls]} if calls else {}
    return {"role": "assistant", "content": content, **listed, **more}
