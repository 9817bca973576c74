"""The parts of a checkpoint that are not a fork: copies of the variables, and of the working folder."""
