"""The memory picture of an estimate or a plan: its data, and the HTML that shows it."""

from snugfit._picture.contents import PeakTensor, Picture, Placement, Section, placement_table
from snugfit._picture.document import fragment, page, sections_fragment

__all__ = [
    "PeakTensor",
    "Picture",
    "Placement",
    "Section",
    "fragment",
    "page",
    "placement_table",
    "sections_fragment",
]
