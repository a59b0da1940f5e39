"""The memory picture of an estimate or a plan: its data, and the HTML that shows it."""

from snugfit._picture.contents import PeakTensor, Picture, Placement, placement_table
from snugfit._picture.document import fragment, page

__all__ = ["PeakTensor", "Picture", "Placement", "fragment", "page", "placement_table"]
