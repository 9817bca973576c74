// The examples on the welcome screen. Clicking one puts its `text` in the editor, or without `text` opens the file chooser.

export const EXAMPLES = [
  { title: "Bring your data", about: "Drop a CSV or any other file here, and ask about it." },
  {
    title: "Watch it run",
    about: "Live output and a progress bar. Stop it half way.",
    mode: "code",
    text: `import time
from tqdm import tqdm

for epoch in range(3):
    for batch in tqdm(range(50), desc=f"epoch {epoch}"):
        time.sleep(0.04)`,
  },
  {
    title: "Plot and tabulate",
    about: "A chart and a table, with pandas and matplotlib.",
    mode: "code",
    text: `import numpy as np, pandas as pd

walks = pd.DataFrame(np.random.randn(250, 3).cumsum(axis=0), columns=list("abc"))
walks.plot(figsize=(5.5, 3))
walks.describe().round(2)`,
  },
  {
    title: "Ask the agent",
    about: "It writes code, runs it, and repairs what fails.",
    mode: "run",
    text: "Plot the gaps between the first 500 primes.",
  },
];
