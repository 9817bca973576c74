"""One module a command. Each has `register(app)`, and imports what it runs only when it runs."""
