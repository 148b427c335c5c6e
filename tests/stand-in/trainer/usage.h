// The CPU time that the process has used, for benchmarks.
#pragma once

// ` pid P threads-ms T process-ms A`, valid until the next call. T is the CPU time of the threads that the process
// had at the first call, none of which may end. A also includes those that a profiler has started since.
const char *describe_usage(void);
