"""The rules that compare the node with its peers. Where `expect` gives a value, that counts instead."""

from ringwatch.health.rule import Rule
from ringwatch.health.rules.drift import rails, versions
from ringwatch.health.rules.drift.gpus import gpu_count_differs
from ringwatch.model.catalogue import drift as causes

RULES = [
    Rule(causes.GPU_COUNT_DIFFERS, gpu_count_differs),
    Rule(causes.RAIL_DIFFERS, rails.rail_differs),
    Rule(causes.RAIL_SPLIT, rails.rail_split),
    Rule(causes.QOS_DIFFERS, rails.qos_differs),
    Rule(causes.MTU_DIFFERS, rails.mtu_differs),
    Rule(causes.VERSION_DIFFERS, versions.version_differs),
]
