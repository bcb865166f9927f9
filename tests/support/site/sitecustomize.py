"""Makes the garbage collector run less often in every Python process that a test starts.

Collections while importing and exiting took half of a short process's time. A server sets its own
thresholds once it is up.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
