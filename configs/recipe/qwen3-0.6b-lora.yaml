# @package _global_
# Qwen3-0.6B on maths with LoRA, on one GPU with 24 GB, which the learner and the engine share.
# It needs neither SGLang nor Transformer Engine.
# It has never run on a GPU. Its keys, layout and memory are checked on a CPU.
model:
  path: Qwen/Qwen3-0.6B
data:
  train: openai/gsm8k:main
  eval: openai/gsm8k:main@test
  prompt_template: "{prompt}\nPut your final answer in \\boxed{}."
  chat_template_kwargs: {enable_thinking: false}
reward: math
lora:
  rank: 32
train:
  steps: 100
  prompts_per_step: 16
  lr: 1.0e-5
  microbatch_tokens: 2048
rollout:
  max_new_tokens: 512
eval:
  every: 25
