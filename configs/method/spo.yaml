# @package _global_
about:
  name: SPO (single stream)
  summary: A prompt's one sample is compared with its tracked success rate. Uncertain prompts come more often.
  arxiv: "2509.13232"
  failures: [zero_gradient_groups, high_variance]
  elsewhere: [spo]
  code: rollout/selection/prompt_pool.py:observe
method:
  advantage: {baseline: tracker, scale: none, whiten: sample}
  filter: {uncertainty: true}
rollout: {samples_per_prompt: 1}
