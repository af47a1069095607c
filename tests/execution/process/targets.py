"""What the tests run in a child of the fork server."""

import os
import subprocess
import sys
import time
from pathlib import Path


def introduce(channel):
    channel.send_bytes(f"{os.getppid()} {'torch' in sys.modules} {list(Path().iterdir())}".encode())


def linger(channel):
    grandchild = subprocess.Popen(["sleep", "600"])
    channel.send_bytes(f"{os.getpid()} {grandchild.pid}".encode())
    time.sleep(600)
