"""What a user of this package imports."""

from snugfit_example._model import Prototypes
from snugfit_example._operator import manhattan

__all__ = ["Prototypes", "manhattan"]
