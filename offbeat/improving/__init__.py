"""`offbeat improve`: rounds of learning, for domains where each real evaluation is costly.

A round explores within a budget, trains the policy, and fits a world model that predicts outcomes.
The new pair, the challenger, replaces the incumbent only if it wins on held-out tasks.
"""
