# Group-relative advantages, a clipped surrogate, and a capped importance weight on each token.
# These are the schema's defaults. There is no KL term and no reference model.
name: grpo
