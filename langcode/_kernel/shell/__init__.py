"""Running cells: the IPython shell, its sockets and output, and the additions to a stock ipykernel."""
