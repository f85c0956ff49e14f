"""Finds the best way to train a language model on a given number of cards."""
