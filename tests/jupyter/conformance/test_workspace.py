def test_values_and_files_go_in_and_out(jupyter):
    data = bytes(range(256)) * 20_000  # More than one chunk, with every byte that a text mode would change.
    jupyter.set("given", {"data": data, "name": "é漢"})
    jupyter.files.write("deep/er/ü.bin", data)
    assert jupyter.get("given") == {"data": data, "name": "é漢"}
    assert jupyter.files.read("deep/er/ü.bin") == data
    assert [(file.path, file.size) for file in jupyter.files.list("deep")] == [("deep/er/ü.bin", len(data))]
