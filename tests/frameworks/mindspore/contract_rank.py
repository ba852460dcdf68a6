"""One worker of the group contract: contract_rank.py SCENARIO."""

from mindspore import communication

from group_worker import Worker
from stepsignal.adapters.mindspore import DistributedGroup

communication.init("mccl")
Worker(DistributedGroup).run()
