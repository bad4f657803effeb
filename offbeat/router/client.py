"""Routes prompts in the caller's own process, behind the interface of the `openai` client."""

import asyncio
import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from offbeat.configs.errors import ConfigError

if TYPE_CHECKING:
    from offbeat.router.switch import Side

Name = str | os.PathLike[str]


class RouterClient:
    """An OpenAI-style client that sends each chat to a weak model or a strong one.

    Call `client.chat.completions.create(model="router-NAME-THRESHOLD", ...)`. Each side is an
    `openai` client, by default `OpenAI()`. With two `AsyncOpenAI` clients, `create` is awaited.
    """

    def __init__(
        self,
        routers: Name | Iterable[Name],
        strong_model: str,
        weak_model: str,
        *,
        strong_client: Any = None,
        weak_client: Any = None,
    ) -> None:
        from offbeat.configs.extras import require
        from offbeat.router.switch import Switch

        require("openai", "RouterClient")
        import openai

        self._switch = Switch([routers] if isinstance(routers, str | os.PathLike) else routers)
        self._sides = {
            "strong": (strong_client or openai.OpenAI(), strong_model),
            "weak": (weak_client or openai.OpenAI(), weak_model),
        }
        are_async = {isinstance(client, openai.AsyncOpenAI) for client, _ in self._sides.values()}
        if len(are_async) > 1:
            raise ConfigError("Give two OpenAI clients, or two AsyncOpenAI clients.")
        create = self._create_async if are_async.pop() else self._create
        self.chat = SimpleNamespace(completions=SimpleNamespace(create=create))

    def route(self, prompt: str, router: str, threshold: float) -> str:
        """Return the name of the model that a prompt would go to."""
        model = f"router-{router}-{threshold}"
        choice = self._switch.choose(model, [{"role": "user", "content": prompt}])
        return self._sides[choice.side][1]

    def _create(self, *, model: str, messages: Iterable[Any], **options: Any) -> Any:
        messages = [*messages]
        first, second = self._switch.order(self._switch.choose(model, messages).side)
        try:
            return self._ask(first, messages, options, may_retry=False)
        except Exception as error:
            self._fall_back_or_raise(first, error)
        return self._ask(second, messages, options, may_retry=True)

    async def _create_async(self, *, model: str, messages: Iterable[Any], **options: Any) -> Any:
        messages = [*messages]
        choice = await asyncio.to_thread(self._switch.choose, model, messages)
        first, second = self._switch.order(choice.side)
        try:
            return await self._ask(first, messages, options, may_retry=False)
        except Exception as error:
            self._fall_back_or_raise(first, error)
        return await self._ask(second, messages, options, may_retry=True)

    def _ask(self, side: "Side", messages: list[Any], options: Any, may_retry: bool) -> Any:
        client, model = self._sides[side]
        client = client if may_retry else client.with_options(max_retries=0)
        return client.chat.completions.create(model=model, messages=messages, **options)

    def _fall_back_or_raise(self, side: "Side", error: Exception) -> None:
        import openai

        from offbeat.router.switch import is_down

        has_refused = isinstance(error, openai.APIStatusError) and is_down(error.status_code)
        if not (has_refused or isinstance(error, openai.APIConnectionError)):
            raise error
        self._switch.failed(side)
