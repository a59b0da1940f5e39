"""Models of the workspaces that cuDNN, oneDNN and attention's backends take."""
