"""Shards a graph of operators over the ranks: a planner chooses a :class:`Plan`, and :class:`Shard` applies it."""

from transforms.sharding.hardware import Hardware
from transforms.sharding.plan import Plan
from transforms.sharding.planner import STRATEGIES, make_plan
from transforms.sharding.shard import Shard

__all__ = ["STRATEGIES", "Hardware", "Plan", "Shard", "make_plan"]
