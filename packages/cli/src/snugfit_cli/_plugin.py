"""The command's entry in the plugin registry. It calls hooks and answers none."""
