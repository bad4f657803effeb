# `schema` holds the defaults of schema.py, and `user_file` what --config names.
defaults:
  - schema
  - method: grpo
  - engine: embedded
  - launcher: local
  - recipe: null
  - user_file
  - _self_
