"""On a card this import logs each read of an environment variable. A dry run logs none."""
