"""The host that `stress.py` drives and kills. It takes one JSON command on each line, and answers each."""

import json
import sys

from langcode.errors import LangcodeError


def say(**message):
    print(json.dumps(message), flush=True)


def wait_for_outsider():
    say(paused=True)
    sys.stdin.readline()


def main(way):
    if way == "scanned":
        import resource

        del resource.prlimit  # As on macOS.
    from langcode.jupyter import Jupyter, Sandbox

    jupyter = Jupyter.local(cwd=".", sandbox=Sandbox() if way == "sandboxed" else None)
    jupyter.expose(wait_for_outsider, read_only=True)
    say(text=jupyter.run_cell("None").text)
    preview = None
    for line in sys.stdin:
        command = json.loads(line)
        try:
            if command["do"] == "run":
                say(text=jupyter.run_cell(command["cells"][0]).text)
                continue
            if command["do"] == "commit":
                report, text = preview.commit(), ""
            elif command["do"] == "preview":
                preview = jupyter.preview("\n".join(command["cells"]))
                report, text = preview.report, preview.result.stdout
            else:
                with jupyter.checkpoint(exact=False, files=True) as point:
                    text = "".join(jupyter.run_cell(cell).stdout for cell in command["cells"])
                    report = jupyter.restore(point)
            say(
                text=text,
                said=preview and preview.result.text[-500:],
                complete=report.complete,
                **vars(report),
            )
        except LangcodeError as error:
            say(error=str(error))


if __name__ == "__main__":
    main(sys.argv[1])
