# @package _global_
about:
  name: Truncated IS
  summary: A weight from the sampler to the learner, capped at 2. The base does this.
  failures: [train_infer_mismatch]
  elsewhere: [rollout_is, rollout_is_threshold, vllm_importance_sampling_correction,
    is_correction_mode, truncated_importance_sampling_ratio, use_tis]
  code: trainer/objective/correction.py:correction_weight
method:
  correction: {weight: token, cap: 2.0}
