// The launching half of every operator in libopapi.so.
#include "abi/operators.h"

OPERATORS(DEFINE_OPERATOR)
