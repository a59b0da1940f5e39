"""`python -m snugfit_cli` is the `snugfit` command."""

from snugfit_cli._app import main

if __name__ == "__main__":
    main()
