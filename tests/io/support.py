"""What the tests of several readers share."""

import json
import subprocess
import sys

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1\n"
# Processor time, as other work on the machine lengthens the time on the clock.
_LOADER = """
import json, resource, sys, time
import torch, {imports}
from advmimo import InputError
from advmimo.io import load_model

torch.set_num_threads(1)
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + {spare_bytes}
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    start = time.process_time()
    try:
        load_model(path)
        message = "loaded"
    except InputError as error:
        message = str(error)
    print(json.dumps([message, time.process_time() - start]))
"""


def load_under_cap(paths, imports, spare_bytes):
    """Each file's error and seconds, in a process that has `spare_bytes` after its `imports`."""
    program = _LOADER.format(imports=imports, spare_bytes=spare_bytes)
    done = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))
