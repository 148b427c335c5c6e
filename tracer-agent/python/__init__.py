"""The code that npu-trace runs in a job's Python, from 3.8 on. It is sent when an option needs it, and never installed.

boot.py starts a thread, loader.py imports the other files from text, and bridge.py talks to the tracer. The tracer
switches on parts: count, marker, memory, modules, operators, profiler, tensors and turns. The other files serve those.

None of this may harm the job. Hooks run on the job's own threads, so the order of statements often matters.
"""
