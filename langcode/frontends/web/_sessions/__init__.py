"""Served sessions: their work, their events, and their place in the state folder."""
