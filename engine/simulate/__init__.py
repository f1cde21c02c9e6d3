"""Predicting a plan's times without a GPU."""
