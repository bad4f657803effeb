# @package _global_
about:
  name: Routing replay
  summary: Later updates keep the experts that the learner chose before the batch.
  arxiv: "2507.18071"
  failures: [moe_instability]
  elsewhere: [use_routing_replay]
  needs: experts
  code: trainer/megatron/layers/router.py:Choices
method:
  routing: old
train: {minibatches: 2}
