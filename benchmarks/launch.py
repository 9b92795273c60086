"""`launch.py FILE COMMAND...` prints the command's times, peak memory and time to write FILE.

This is a separate, small process because Linux counts a parent's memory toward its child's peak.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

start_time, measurements = time.perf_counter(), {}
with subprocess.Popen(sys.argv[2:], stdout=subprocess.DEVNULL) as process:
    while sys.argv[1] and not measurements and process.poll() is None:
        time.sleep(0.02)
        if Path(sys.argv[1]).exists():
            measurements["first update, s"] = time.perf_counter() - start_time
seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
totals = {
    "s": seconds,
    "processor s": usage.ru_utime + usage.ru_stime,
    "MB": usage.ru_maxrss / 1024,
}
print(json.dumps(totals | measurements))
sys.exit(process.returncode)
