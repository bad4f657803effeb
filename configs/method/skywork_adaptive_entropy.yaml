# @package _global_
about:
  name: Adaptive entropy control
  summary: An entropy bonus that grows while entropy is under 0.2 nats.
  arxiv: "2505.22312"
  failures: [entropy_collapse]
  elsewhere: [use_adaptive_entropy, entropy_target]
  code: trainer/objective/entropy_control.py:after_step
method:
  entropy: {control: target}
