"""What the ranks of a job tell each other."""

from snugfit._ranks.channel import Channel, Topic, join_launched_job
