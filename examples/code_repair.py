"""Mend a function in a sandbox, with up to three tries. Rows have `code` and `test`.

offbeat eval model.path=Qwen/Qwen3-1.7B engine=sglang data.eval=examples/bugs.jsonl \\
    agent=examples/code_repair.py:repair reward=examples/code_repair.py:tests_pass \\
    rollout.max_context_tokens=8192
"""

import re
import secrets

from openai import OpenAI

import offbeat


def run_tests(task, sandbox):
    """The tests' error, if any. Code can exit with 0 early, so the tests end by printing a word."""
    word = secrets.token_hex(8)
    program = f"from solution import *\n{task['test']}\nprint({word!r})"
    result = sandbox.run("python -B -", timeout_s=10, stdin=program)
    return None if word in result.stdout else result.stderr[-1000:] or "The tests did not finish."


@offbeat.agent
def repair(task, llm, sandbox):
    sandbox.write("solution.py", task["code"])
    messages, intro = [], f"Mend this. Reply with one Python block.\n```python\n{task['code']}```\n"
    with OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        while len(messages) < 6 and (error := run_tests(task, sandbox)):
            messages.append({"role": "user", "content": f"{intro}The tests say:\n{error}"})
            reply = client.chat.completions.create(model=llm.model, messages=messages)
            messages.append(message := reply.choices[0].message)
            if block := re.search(r"```(?:python)?\n(.*?)```", message.content or "", re.S):
                sandbox.write("solution.py", block[1])
            intro = ""


@offbeat.evaluator
def tests_pass(task, episode, sandbox):
    return run_tests(task, sandbox) is None
