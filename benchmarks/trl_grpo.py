"""The TRL side of step_time.py: GRPOTrainer on the same job. Writes each step's time as JSON."""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def last_number_matches(completions, answer, **_):
    found = [re.findall(r"\d+", messages[0]["content"]) for messages in completions]
    return [float(numbers[-1:] == [want]) for numbers, want in zip(found, answer, strict=True)]


class StepClock(TrainerCallback):
    def __init__(self):
        self.times_s = []

    def on_train_begin(self, *args, **kwargs):
        self.last = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        now = time.perf_counter()
        self.times_s.append(now - self.last)
        self.last = now


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    chats = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    clock = StepClock()
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=args.steps,
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=16,
            learning_rate=2e-5,
            lr_scheduler_type="constant",
            beta=0.0,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            model_init_kwargs={"dtype": "float32"},
            save_strategy="no",
            report_to="none",
            logging_steps=1,
        )
        GRPOTrainer(
            model=args.model,
            reward_funcs=last_number_matches,
            args=config,
            train_dataset=Dataset.from_list(chats),
            callbacks=[clock],
        ).train()
    args.out.write_text(json.dumps(clock.times_s))


if __name__ == "__main__":
    main()
