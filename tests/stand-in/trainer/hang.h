// The ways in which a rank hangs its job.
#pragma once

void hang_forever(void);
