# @package _global_
# Qwen3-8B on maths, on one node of 8 GPUs with 80 GB each: 4 learn and 4 sample.
# It has never run on GPUs. Its keys, layout and memory for weights are checked on a CPU.
defaults:
  - override /engine: sglang
model:
  path: Qwen/Qwen3-8B
data:
  train: openai/gsm8k:main
  eval: openai/gsm8k:main@test
  prompt_template: "{prompt}\nPut your final answer in \\boxed{}."
  chat_template_kwargs: {enable_thinking: false}
reward: math
train:
  steps: 200
  prompts_per_step: 64
  lr: 1.0e-6
  microbatch_tokens: 4096
rollout:
  max_new_tokens: 2048
eval:
  every: 20
parallel: {tp: 2, pp: 2, dp: 1}
engine: {count: 4, tp: 1}
run:
  stall_timeout_s: 300  # SGLang may compile kernels for minutes
