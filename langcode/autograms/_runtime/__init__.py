"""Running a program for one turn of a conversation."""
