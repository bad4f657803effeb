# @package _global_
# Qwen3-30B-A3B thinks for up to 32k tokens, on 16 nodes of 8 GPUs with 80 GB each.
# Long answers make sampling the larger job, so 4 nodes learn and 12 sample.
# It has never run on GPUs. Its keys, layout and memory are checked on a CPU.
defaults:
  - qwen3-8b
  - override /launcher: ray
  - _self_
model:
  path: Qwen/Qwen3-30B-A3B
data:
  chat_template_kwargs: {enable_thinking: true}
train:
  prompts_per_step: 128
  microbatch_tokens: 32768
rollout:
  max_new_tokens: 32768
  timeout_s: 7200
parallel: {tp: 2, pp: 2, cp: 2, ep: 8, dp: 4}  # a layer's experts stay on one node
# A rank of engine.tp=4 caches just one of the 4 key-value heads.
engine: {count: 24, tp: 4, max_episodes: 128}
run:
  timeout_s: 3600
