"""Subcommands of `dryrun`, which cli.py registers."""
