# @package _global_
# A 135M model learns to pick the largest of three numbers, in minutes on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:largest
  eval: builtin:largest
reward: number
train:
  steps: 30
  prompts_per_step: 6
  lr: 2.0e-5
rollout:
  samples_per_prompt: 8
  max_new_tokens: 16
