# @package _global_
about:
  name: No KL penalty
  summary: No KL term and no reference model. The base does this.
  arxiv: "2503.14476"
  elsewhere: [beta=0.0]
  code: configs/sections/method.py:has_reference
method:
  reward: {kl: 0.0}
  kl: {coef: 0.0}
