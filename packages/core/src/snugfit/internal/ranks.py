"""What the ranks of a job tell each other."""

from snugfit._ranks.channel import Channel, Topic, join_launched_job
from snugfit._ranks.collectives import (
    ON_DEMAND,
    ORDERED,
    Team,
    finish,
    finish_all,
    is_collective,
    is_ordered,
    started,
)
from snugfit._ranks.torch_private import local_of, with_local, wrapper_like
