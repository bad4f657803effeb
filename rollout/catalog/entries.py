"""The kinds of entry that a catalog holds, besides functions. `import offbeat` exports them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, field


class Tool(Struct, frozen=True):
    """A tool with an explicit JSON schema, for when a function's signature can't give one."""

    name: str
    description: str
    function: Callable[..., Any]  # plain or async, called with the arguments as keywords
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object"})

    def listing(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


class MCPServer(Struct, frozen=True):
    """An MCP server, whose tools are each named NAME__TOOL. Give a `command` or a `url`."""

    name: str
    command: Sequence[str] = ()
    url: str | None = None
    env: Mapping[str, str] | None = None  # a command gets these, and only basics such as PATH
    timeout_s: float = 60  # for the start, and for each call


class Skill(Struct, frozen=True):
    """Instructions for the model, which are shown together with the tools that they name."""

    name: str
    description: str  # when it applies; this is what is ranked
    instructions: str
    tools: Sequence[str | Callable[..., Any]] = ()


class Fact(Struct, frozen=True):
    """A statement for the model, which is repeated once it has fallen far back in the chat."""

    text: str
    about: str = ""  # further words to find it by
    always: bool = False  # relevant whatever is said
