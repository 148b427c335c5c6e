// The float32 arithmetic of a small network. Inputs are broadcast, and strides honoured.
#pragma once

#include "operators/arguments.h"

#define INPUT_LIMIT 3

// Gives one element from the same element of each input, and the calculation's constants.
typedef float formula(const float *inputs, const float *constants);

// It holds copies of its tensors' descriptions, as the originals are destroyed before the device runs it.
struct calculation {
    struct calculation *next;
    void (*run)(const struct calculation *calculation);
    formula *formula;
    // Those that are not used have no data.
    struct tensor inputs[INPUT_LIMIT];
    struct tensor output;
    float constants[2];
};

int64_t element_count(const struct tensor *tensor);

// output = formula(inputs)
void map_elements(const struct calculation *calculation);
// The same, summed over the dimensions in which the output, aligned at its last, is smaller than the first input.
void sum_elements(const struct calculation *calculation);
// output = constants[0] * inputs[0] x inputs[1] + constants[1] * inputs[2]
void multiply_matrices(const struct calculation *calculation);

// Runs and frees a chain of calculations.
void run_calculations(void *first, bool runs_again);
