# @package _global_
about:
  name: Overlong filter and soft penalty
  summary: The reward falls by up to 1 over the last fifth of the length limit.
  arxiv: "2503.14476"
  failures: [truncation_noise]
  elsewhere: [overlong_buffer_cfg, mask_truncated_completions, overlong_buffer_len,
    overlong_filtering, overlong_reward_penalty]
  code: trainer/objective/shaping.py:shaped
method:
  reward: {overlong: {factor: 1.0}}
