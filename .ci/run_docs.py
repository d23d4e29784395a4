"""Run the Python blocks of each Markdown file given, in order, as one program for each file."""

import re
import sys
import warnings
from pathlib import Path

from jaxssm import FitWarning

warnings.simplefilter("error", FitWarning)
for page in map(Path, sys.argv[1:]):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    exec(compile("".join(blocks), str(page), "exec"), {"__name__": "__main__"})
    print(f"{page.name}: ran {len(blocks)} blocks", file=sys.stderr)
