// Plain loops over strided tensors.
#include "operators/arithmetic.h"

#include <stdlib.h>

int64_t element_count(const struct tensor *tensor) {
    int64_t count = 1;
    for (size_t dimension = 0; dimension < tensor->rank; dimension++) {
        count *= tensor->sizes[dimension];
    }
    return count;
}

// The element at a row-major position of `shape`, to which the tensor is broadcast.
static float *element(const struct tensor *tensor, const struct tensor *shape, int64_t position) {
    int64_t offset = 0;
    for (size_t back = 1; back <= shape->rank && back <= tensor->rank; back++) {
        int64_t size = shape->sizes[shape->rank - back];
        if (tensor->sizes[tensor->rank - back] != 1) {
            offset += position % size * tensor->strides[tensor->rank - back];
        }
        position /= size;
    }
    return tensor->data + offset;
}

static float evaluate(const struct calculation *calculation, const struct tensor *shape, int64_t position) {
    float inputs[INPUT_LIMIT] = {0};
    for (size_t index = 0; index < INPUT_LIMIT && calculation->inputs[index].data != NULL; index++) {
        inputs[index] = *element(&calculation->inputs[index], shape, position);
    }
    return calculation->formula(inputs, calculation->constants);
}

void map_elements(const struct calculation *calculation) {
    const struct tensor *output = &calculation->output;
    for (int64_t position = 0, count = element_count(output); position < count; position++) {
        *element(output, output, position) = evaluate(calculation, output, position);
    }
}

void sum_elements(const struct calculation *calculation) {
    const struct tensor *output = &calculation->output;
    const struct tensor *shape = &calculation->inputs[0];
    for (int64_t position = 0, count = element_count(output); position < count; position++) {
        *element(output, output, position) = 0;
    }
    for (int64_t position = 0, count = element_count(shape); position < count; position++) {
        *element(output, shape, position) += evaluate(calculation, shape, position);
    }
}

void multiply_matrices(const struct calculation *calculation) {
    const struct tensor *left = &calculation->inputs[0];
    const struct tensor *right = &calculation->inputs[1];
    const struct tensor *addend = &calculation->inputs[2];
    const struct tensor *output = &calculation->output;
    for (int64_t position = 0, count = element_count(output); position < count; position++) {
        const float *row = left->data + position / output->sizes[1] * left->strides[0];
        const float *column = right->data + position % output->sizes[1] * right->strides[1];
        double sum = 0;
        for (int64_t inner = 0; inner < left->sizes[1]; inner++) {
            sum += (double)row[inner * left->strides[1]] * column[inner * right->strides[0]];
        }
        sum *= calculation->constants[0];
        if (addend->data != NULL) {
            sum += calculation->constants[1] * *element(addend, output, position);
        }
        *element(output, output, position) = sum;
    }
}

static bool uses_only_floats(const struct calculation *calculation) {
    bool only_floats = calculation->output.type == ACL_FLOAT;
    for (size_t index = 0; index < INPUT_LIMIT; index++) {
        only_floats &= calculation->inputs[index].type == ACL_FLOAT;
    }
    return only_floats;
}

void run_calculations(void *first, bool runs_again) {
    for (struct calculation *calculation = first, *next; calculation != NULL; calculation = next) {
        if (uses_only_floats(calculation)) {
            calculation->run(calculation);
        }
        next = calculation->next;
        if (!runs_again) {
            free(calculation);
        }
    }
}
