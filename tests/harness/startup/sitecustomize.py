"""Every Python process that a test starts runs this file first."""

import gc

# With the default of 700, the collector scans every object many times during a heavy import.
gc.set_threshold(100_000)
