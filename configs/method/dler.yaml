# @package _global_
about:
  name: DLER truncation penalty
  summary: A sample that the length limit cut gets no reward.
  arxiv: "2510.15110"
  failures: [length_bias]
  elsewhere: [stop_properly_penalty_coef]
  code: trainer/objective/shaping.py:shaped
method:
  reward: {truncated_scale: 0.0}
