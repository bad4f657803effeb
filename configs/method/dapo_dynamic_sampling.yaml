# @package _global_
about:
  name: Dynamic sampling
  summary: Groups of equal rewards are dropped, and new prompts are sampled in their place.
  arxiv: "2503.14476"
  failures: [zero_gradient_groups]
  elsewhere: [filter_groups, dynamic_filtering_enable, use_dynamic_sampling, difficulty_mask,
    dynamic_sampling_filter_path, dynamic_bs]
  code: weight_sync/ledger.py:discard
method:
  filter: {zero_variance: true}
