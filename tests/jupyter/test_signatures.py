from langcode.jupyter import Jupyter

SENDS_TWO = """
from jupyter_client.session import Session
kernel = get_ipython().kernel
for key, text in [(b"another key", "forged"), (kernel.session.key, "signed")]:
    content = {"name": "stdout", "text": text}
    Session(key=key).send(kernel.iopub_socket, "stream", content, kernel.get_parent("shell"))
"""


def test_a_wrongly_signed_message_from_a_stock_kernel_is_dropped(kernelspecs):
    with Jupyter.local(kernel_name="stock") as jupyter:
        assert jupyter.run_cell(SENDS_TWO).text == "signed"
