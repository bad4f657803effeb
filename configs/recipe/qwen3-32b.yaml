# @package _global_
# Qwen3-32B on maths, on four nodes of 8 GPUs with 80 GB each: two nodes learn and two sample.
# It has never run on GPUs. Its keys, layout and memory for weights are checked on a CPU.
defaults:
  - qwen3-8b
  - override /launcher: ray
  - _self_
model:
  path: Qwen/Qwen3-32B
train:
  prompts_per_step: 128
  microbatch_tokens: 3072
parallel: {tp: 8, pp: 2, dp: 1}
engine: {count: 8, tp: 2}
