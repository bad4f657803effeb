# @package _global_
about:
  name: AEnt
  summary: An entropy bonus over the likelier tokens, steered to keep entropy in a range.
  arxiv: "2509.03493"
  failures: [entropy_collapse]
  elsewhere: [entropy_clamp]
  code: trainer/logprobs.py:token_scores
method:
  entropy: {coef: 0.0002, control: range, drop: 0.4}
