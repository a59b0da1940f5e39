"""What plans keep on the host."""

from snugfit_autochunk._run import transfers


def pinned_bytes():
    return sum(slab.nbytes for host in transfers._HOSTS.values() for slab in host.slabs)
