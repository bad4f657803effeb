# @package _global_
about:
  name: GPG
  summary: A plain policy gradient, scaled up by the share of groups that give no gradient.
  arxiv: "2504.02546"
  failures: [critic_cost]
  elsewhere: [gpg]
  code: trainer/objective/advantages.py:_active_share
method:
  advantage: {scale: active_share}
  surrogate: {kind: pg}
