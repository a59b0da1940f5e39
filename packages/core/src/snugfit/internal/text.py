"""Sizes, tables, pages and JSON, as people read and write them. It does not import torch."""

from snugfit._errors import SnugfitWarning
from snugfit._picture import Bar, PeakTensor, Placement, layout_fragment, page, placement_table
from snugfit._text import json_files
from snugfit._text.progress import progress
from snugfit._text.sizes import forgotten_unit_hint, format_size, parse_size
from snugfit._text.tables import format_seconds, table
from snugfit._text.warning import warn
