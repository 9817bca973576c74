def test_values_and_files_go_in_and_out(jupyter):
    data = bytes(range(256)) * 20_000  # More than one chunk, with every byte that a text mode would change.
    jupyter.set("given", {"data": data, "name": "é漢"})
    jupyter.files.write("deep/er/ü.bin", data)
    assert jupyter.get("given") == {"data": data, "name": "é漢"}
    assert jupyter.files.read("deep/er/ü.bin") == data
    assert [(file.path, file.size) for file in jupyter.files.list("deep")] == [("deep/er/ü.bin", len(data))]


def test_a_fork_has_the_same_state_and_shares_none(jupyter):
    jupyter.run_cell("rows = [1]")
    with jupyter.fork(exact=False) as fork:
        fork.run_cell("rows.append('fork')")
        jupyter.run_cell("rows.append('original')")
        assert fork.get("rows") == [1, "fork"]
    assert jupyter.get("rows") == [1, "original"]
