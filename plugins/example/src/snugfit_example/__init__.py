"""An example snugfit plugin. Importing `snugfit_example.nn` defines its operator."""
