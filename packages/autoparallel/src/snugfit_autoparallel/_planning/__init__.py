"""From a model's example call to a plan whose exact peak is within the budget."""
