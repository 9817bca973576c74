"""Files, variables, host functions and packages: what crosses between the host and a kernel."""
