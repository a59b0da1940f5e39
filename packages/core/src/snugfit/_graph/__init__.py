"""What every stage says about a graph: values, operator calls, facts and axes."""
