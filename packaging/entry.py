"""Where the frozen app starts."""

import os
import sys

# A windowed program on Windows has no standard streams, and libraries expect to write to them.
for name in ("stdout", "stderr"):
    if getattr(sys, name) is None:
        setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115, PTH123

if os.environ.get("FITROOM_SELF_CHECK"):
    from self_check import main
else:
    from fitroom.__main__ import main

sys.exit(main())
