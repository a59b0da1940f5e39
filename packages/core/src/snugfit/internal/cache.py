"""The folder in which plans outlive the process. It needs no torch."""

from snugfit import _store as store
