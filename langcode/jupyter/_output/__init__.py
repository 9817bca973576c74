"""From kernel messages to events and a result, without any I/O."""
