# @package _global_
about:
  name: FlashREINFORCE
  summary: Each prompt's one sample is compared with the batch's mean. Samples that drifted are dropped.
  failures: [critic_cost, stale_policy]
  elsewhere: [flash_reinforce, is_correction_gating]
  code: trainer/objective/advantages.py:_batch_mean
method:
  advantage: {baseline: batch_mean, scale: none}
  surrogate: {kind: pg}
  correction:
    weight: token
    gates: {flash: {statistic: bkl, level: seq_mean, max: 0.005}}
  aggregate: seq_mean
rollout: {samples_per_prompt: 1}
train: {minibatches: 1}
