"""`python -m tests.catalogue NAME FILE SOURCE` adds a model to resources/geometry.json.

FILE is a GGUF file, of which only the header is read, or a config.json. SOURCE says where it is
published. A family of resources/catalogue.json then names it as its "geometry".
"""

import json
import sys
from pathlib import Path

from tests.catalogue.summaries import GEOMETRY, summary_of_file, write_summaries

name, file, source = sys.argv[1:]
known = json.loads(GEOMETRY.read_bytes())
write_summaries(known | {name: {"source": source, **summary_of_file(Path(file))}})
