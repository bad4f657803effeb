# @package _global_
about:
  name: GRPO with replay buffer
  summary: A stored group of an earlier step replaces a group of equal rewards.
  failures: [zero_gradient_groups]
  elsewhere: [replay_buffer_size]
  code: launch/control/group_store.py:substitute
method:
  filter: {replay: 64}
