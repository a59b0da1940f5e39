"""The memory picture of an estimate or a plan: its data, and the HTML that shows it."""

from snugfit._picture.contents import Bar, PeakTensor, Picture, Placement, Section, placement_table
from snugfit._picture.document import fragment, layout_fragment, page, sections_fragment

__all__ = [
    "Bar",
    "PeakTensor",
    "Picture",
    "Placement",
    "Section",
    "fragment",
    "layout_fragment",
    "page",
    "placement_table",
    "sections_fragment",
]
