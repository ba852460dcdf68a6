"""One rank of the group contract: transports.py SCENARIO TRANSPORT."""

import datetime
import os
import sys

from group_worker import Worker

rank, transport = int(os.environ.get("PLACE", 0)), sys.argv[2]
if transport == "torch":
    import torch

    from stepsignal.adapters.torch import DistributedGroup

    timeout = datetime.timedelta(hours=5)
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2, timeout=timeout)
    group = DistributedGroup()
    for _ in range(30):  # as ranks do that refuse a callback at once
        group.connect()
        group.disconnect()
    group.connect()
    assert group._own._get_backend(torch.device("cpu")).options._timeout == timeout
elif transport == "jax":
    from jax_ranks import start

    start()
    from stepsignal.adapters.jax import DistributedGroup
else:
    from stepsignal.adapters.mpi import DistributedGroup

Worker(DistributedGroup).run()
