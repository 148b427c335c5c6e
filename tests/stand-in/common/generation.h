// The CANN generations, oldest first. The build sets GENERATION to one of them.
#pragma once

#define CANN_A 1 // 8.0 and 8.1
#define CANN_B 2 // 8.2
#define CANN_C 3 // 8.3
#define CANN_D 4 // 8.5
#define CANN_E 5 // 9.0
#define CANN_F 6 // 9.1

// ACL and HCCL are split into forwarders and implementations.
#define LAYERED (GENERATION >= CANN_D)
// libprofapi tells the profiler which devices are open. Before that, libmspti saw only its own set-device wrapper.
#define ANNOUNCES_DEVICES (GENERATION >= CANN_E)
