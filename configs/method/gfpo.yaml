# @package _global_
about:
  name: GFPO
  summary: Of 16 samples, only the 8 shortest train.
  arxiv: "2508.09726"
  failures: [length_bias]
  elsewhere: [num_remains_in_group]
  code: trainer/objective/shaping.py:kept
method:
  filter: {keep_top: 8}
rollout: {samples_per_prompt: 16}
