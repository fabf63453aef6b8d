"""Peak memory of a process. Only the standard library is imported, so peers can use it too."""

import re
from pathlib import Path


def read_peak_memory_gb():
    """Return the peak resident memory on Linux. `ru_maxrss` would include the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1e6
