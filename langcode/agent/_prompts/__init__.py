"""What the model is told, and how its replies are read."""
