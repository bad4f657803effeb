# @package _global_
about:
  name: Bias-corrected EMA reference
  summary: The KL term's reference follows the policy, by a bias-corrected average.
  arxiv: "2508.00180"
  elsewhere: [bema_for_ref_model]
  code: trainer/megatron/reference.py:follow
method:
  kl: {coef: 0.001, estimator: k3}
  reference: {kind: bema}
