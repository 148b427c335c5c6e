"""Runs a command such as `ssh -W`, and delays its input and its output like a long link: delay.py SECONDS COMMAND..."""

import os
import queue
import subprocess
import sys
import threading
import time


def receive(source, chunks):
    while chunk := os.read(source, 1 << 16):
        chunks.put((time.monotonic() + float(sys.argv[1]), chunk))
    chunks.put((0, b""))


def forward(source, target):
    chunks = queue.SimpleQueue()
    threading.Thread(target=receive, args=(source, chunks), daemon=True).start()
    with target:
        while (item := chunks.get())[1]:
            time.sleep(max(0, item[0] - time.monotonic()))
            target.write(item[1])
            target.flush()


child = subprocess.Popen(sys.argv[2:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
threading.Thread(target=forward, args=(0, child.stdin), daemon=True).start()
forward(child.stdout.fileno(), sys.stdout.buffer)
os._exit(child.wait())
