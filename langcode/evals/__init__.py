"""Evaluation of answering strategies."""
