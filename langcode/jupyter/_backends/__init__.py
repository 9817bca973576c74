"""How a kernel is started and reached. Everything here, constructors aside, runs on the core loop."""
