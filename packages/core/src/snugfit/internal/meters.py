"""What lets a fitted model read its own peak from a watch that is running."""

from snugfit._meter import Level
