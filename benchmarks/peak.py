"""Peak memory, for the benchmarks that report it."""

import resource


def peak_bytes() -> int:
    "The largest resident size that this process has had."
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
