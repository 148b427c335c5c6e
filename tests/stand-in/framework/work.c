// c10d::Work, which the work of every backend derives from.
#include "abi/torch.h"

uint8_t type_of_work(const struct work *work) {
    return work->type;
}
