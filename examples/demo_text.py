"""Write the text for `make demo`, Python's own language reference, as JSONL: python demo_text.py FILE."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
path.write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))
