"""What npu-trace runs in a job's Python, from 3.8 on. It is sent when an option asks for it, and never installed."""
