"""Finds the limit of a value, such as the batch size, by running the program again and again."""
