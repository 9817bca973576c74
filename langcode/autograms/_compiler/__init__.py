"""Turning Python source and spreadsheets into nodes."""
