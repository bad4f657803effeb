# @package _global_
about:
  name: LitePPO
  summary: A reward less its group's mean is divided by the batch's standard deviation.
  arxiv: "2508.08221"
  elsewhere: [liteppo, scale_rewards=batch]
  code: trainer/objective/advantages.py:_batch_std
method:
  advantage: {scale: batch_std}
