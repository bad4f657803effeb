"""What a user would write, for the tests of methods."""

import json
import urllib.request


class Doors:
    """Three turns. What the model sees depends on its last reply, so some turns share a state."""

    def reset(self, task):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        is_open = text[:1].islower()
        return "open" if is_open else "shut", is_open + len(set(text)) / 100, self.turns == 3


def retrying(task, llm):
    """An agent that asks twice and goes on from the second reply, which makes two branches."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}

    def ask(messages):
        body = json.dumps({"messages": messages, "max_tokens": 3 + task["answer"] % 3}).encode()
        request = urllib.request.Request(f"{llm.base_url}/chat/completions", body, headers)
        with opener.open(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    first, second = ask(task.messages), ask(task.messages)
    more = [{"role": "assistant", "content": second}, {"role": "user", "content": "More."}]
    return first + second + ask([*task.messages, *more])


def by_answer(tokens, scale):
    """An advantage for each token, from its row, its position and the old policy."""
    answers = tokens.old.new_tensor([row["answer"] for row in tokens.samples.rows])
    advantages = scale * (answers[tokens.sample] % 3 - 1) * tokens.position + 0.1 * tokens.old
    return advantages, {"group_size": len(tokens.samples)}


def squared(tokens, power):
    penalty = tokens.mean(tokens.logprobs) ** power / 100 - 0.5 * tokens.entropy
    return -tokens.advantages * tokens.logprobs + penalty
