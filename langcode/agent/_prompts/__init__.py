"""What the model is told, and how its replies are read.

Before a request, `survey.py` looks at the kernel's variables and files. `prompts.py` puts that and the earlier
attempts into words. `replies.py` then finds the program in the model's reply, using `blocks.py` to find the
blocks of code in text, and `steps.py` to choose among them.
"""
