# @package _global_
about:
  name: Rollout routing replay (R3)
  summary: The learner keeps the experts that the engine chose. The base does this.
  arxiv: "2510.11370"
  failures: [moe_instability, train_infer_mismatch]
  elsewhere: [enable_rollout_routing_replay, router_replay, use_rollout_routing_replay,
    enable_router_replay]
  needs: experts
  code: trainer/megatron/layers/router.py:ReplayRouter
method:
  routing: sampler
