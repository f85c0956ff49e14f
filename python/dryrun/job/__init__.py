"""A job: the user's command, and every process under it."""
