// The planning half of the operators that compute real results: those of Linear, ReLU, MSE, AdamW and DDP.
#include "abi/operators.h"
#include "operators/arithmetic.h"

#include <math.h>

#define REDUCE_MEAN 1

#define FIRST_PHASE(operation, ...) \
    EXPORT int aclnn##operation##GetWorkspaceSize(__VA_ARGS__, uint64_t *workspace_size, struct executor **executor)

// Ends a first phase with one kernel that runs the calculations.
#define PLAN_AS(kernel_name, kernel_type, calculations)                                \
    static struct kernel_function kernel = {.name = kernel_name, .type = kernel_type}; \
    *workspace_size = 0;                                                               \
    *executor = stand_in_plan_kernel(&kernel, run_calculations, calculations);         \
    return 0
#define PLAN(operation, calculations) PLAN_AS(KERNEL_NAME(operation), TASK_AIVEC, calculations)

#define FORMULA(name, expression)                                                  \
    static float name(UNUSED const float *inputs, UNUSED const float *constants) { \
        return expression;                                                         \
    }

// clang-format off
FORMULA(constant, constants[0])
FORMULA(identity, inputs[0])
FORMULA(rectified, fmaxf(inputs[0], 0))
FORMULA(square_root, sqrtf(inputs[0]))
FORMULA(plus_constant, inputs[0] + constants[0])
FORMULA(times_constant, inputs[0] * constants[0])
FORMULA(over_constant, inputs[0] / constants[0])
FORMULA(plus_multiple, inputs[0] + constants[0] * inputs[1])
FORMULA(plus_product, inputs[0] + constants[0] * inputs[1] * inputs[2])
FORMULA(plus_quotient, inputs[0] + constants[0] * inputs[1] / inputs[2])
FORMULA(interpolated, inputs[0] + constants[0] * (inputs[1] - inputs[0]))
FORMULA(squared_error, constants[0] * (inputs[0] - inputs[1]) * (inputs[0] - inputs[1]))
FORMULA(squared_error_gradient, constants[0] * 2 * (inputs[0] - inputs[1]) * inputs[2])
FORMULA(gated_gradient, inputs[1] > constants[0] ? inputs[0] : 0)
// clang-format on

typedef const struct tensor *tensor_inputs[INPUT_LIMIT];
typedef const struct list *list_inputs[INPUT_LIMIT];

static struct calculation *map(formula *formula, tensor_inputs inputs, double constant, const struct tensor *output) {
    struct calculation calculation = {.run = map_elements, .formula = formula, .output = *output};
    calculation.constants[0] = constant;
    for (size_t index = 0; index < INPUT_LIMIT && inputs[index] != NULL; index++) {
        calculation.inputs[index] = *inputs[index];
    }
    return duplicate(&calculation, sizeof calculation);
}

static struct calculation *sum(formula *formula, tensor_inputs inputs, double constant, const struct tensor *output) {
    struct calculation *calculation = map(formula, inputs, constant, output);
    calculation->run = sum_elements;
    return calculation;
}

static struct calculation *product(tensor_inputs inputs, double alpha, double beta, const struct tensor *output) {
    struct calculation *calculation = map(NULL, inputs, alpha, output);
    calculation->run = multiply_matrices;
    calculation->constants[1] = beta;
    return calculation;
}

// One calculation for each tensor of the lists, in their order.
static struct calculation *map_each(formula *formula, list_inputs lists, double constant, const struct list *outputs) {
    struct calculation *first = NULL;
    for (size_t item = outputs->count; item-- > 0;) {
        tensor_inputs inputs = {NULL};
        for (size_t index = 0; index < INPUT_LIMIT && lists[index] != NULL; index++) {
            inputs[index] = lists[index]->items[item].tensor;
        }
        struct calculation *calculation = map(formula, inputs, constant, outputs->items[item].tensor);
        calculation->next = first;
        first = calculation;
    }
    return first;
}

static double loss_scale(const struct tensor *prediction, int64_t reduction) {
    return reduction == REDUCE_MEAN ? 1.0 / element_count(prediction) : 1;
}

FIRST_PHASE(Addmm, struct tensor *bias, struct tensor *left, struct tensor *right, struct scalar *beta,
            struct scalar *alpha, struct tensor *output, UNUSED int8_t precision) {
    PLAN_AS("aclnnAddmm_MatMulCommon_MatMulV2", TASK_AICORE,
            product((tensor_inputs){left, right, bias}, alpha->value, beta->value, output));
}

FIRST_PHASE(Mm, struct tensor *left, struct tensor *right, struct tensor *output, UNUSED int8_t precision) {
    PLAN_AS("aclnnMm_MatMulCommon_MatMulV2", TASK_AICORE, product((tensor_inputs){left, right}, 1, 0, output));
}

FIRST_PHASE(Relu, struct tensor *input, struct tensor *output) {
    PLAN(Relu, map(rectified, (tensor_inputs){input}, 0, output));
}

FIRST_PHASE(ThresholdBackward, struct tensor *gradient, struct tensor *input, struct scalar *threshold,
            struct tensor *output) {
    PLAN(ThresholdBackward, map(gated_gradient, (tensor_inputs){gradient, input}, threshold->value, output));
}

FIRST_PHASE(MseLoss, struct tensor *prediction, struct tensor *target, int64_t reduction, struct tensor *output) {
    PLAN(MseLoss, sum(squared_error, (tensor_inputs){prediction, target}, loss_scale(prediction, reduction), output));
}

FIRST_PHASE(MseLossBackward, struct tensor *gradient, struct tensor *prediction, struct tensor *target,
            int64_t reduction, struct tensor *output) {
    tensor_inputs inputs = {prediction, target, gradient};
    PLAN(MseLossBackward, map(squared_error_gradient, inputs, loss_scale(prediction, reduction), output));
}

FIRST_PHASE(ReduceSum, struct tensor *input, struct list *dimensions, bool keep_dimensions, UNUSED int type,
            struct tensor *output) {
    // The output as it would be with the summed dimensions kept.
    struct tensor kept = *output;
    if (!keep_dimensions && output->rank > 0) {
        kept.rank = input->rank;
        bool summed[DIMENSION_LIMIT] = {false};
        for (size_t index = 0; index < dimensions->count; index++) {
            summed[(dimensions->items[index].integer + input->rank) % input->rank] = true;
        }
        for (size_t dimension = 0, remaining = 0; dimension < input->rank; dimension++) {
            kept.sizes[dimension] = summed[dimension] ? 1 : input->sizes[dimension];
            kept.strides[dimension] = summed[dimension] ? 0 : output->strides[remaining++];
        }
    }
    PLAN_AS("aclnnReduceSum_ReduceSumOpAiCore_ReduceSum", TASK_MIX_AIV,
            sum(identity, (tensor_inputs){input}, 0, &kept));
}

FIRST_PHASE(InplaceFillScalar, struct tensor *self, struct scalar *value) {
    PLAN(InplaceFillScalar, map(constant, (tensor_inputs){NULL}, value->value, self));
}

FIRST_PHASE(InplaceZero, struct tensor *self) {
    PLAN(InplaceZero, map(constant, (tensor_inputs){NULL}, 0, self));
}

FIRST_PHASE(InplaceOne, struct tensor *self) {
    PLAN(InplaceOne, map(constant, (tensor_inputs){NULL}, 1, self));
}

FIRST_PHASE(InplaceCopy, struct tensor *self, struct tensor *source) {
    PLAN(InplaceCopy, map(identity, (tensor_inputs){source}, 0, self));
}

FIRST_PHASE(Add, struct tensor *input, struct tensor *other, struct scalar *alpha, struct tensor *output) {
    PLAN(Add, map(plus_multiple, (tensor_inputs){input, other}, alpha->value, output));
}

FIRST_PHASE(InplaceAdd, struct tensor *self, struct tensor *other, struct scalar *alpha) {
    PLAN(InplaceAdd, map(plus_multiple, (tensor_inputs){self, other}, alpha->value, self));
}

FIRST_PHASE(Muls, struct tensor *input, struct scalar *factor, struct tensor *output) {
    PLAN(Muls, map(times_constant, (tensor_inputs){input}, factor->value, output));
}

FIRST_PHASE(InplaceMuls, struct tensor *self, struct scalar *factor) {
    PLAN(InplaceMuls, map(times_constant, (tensor_inputs){self}, factor->value, self));
}

FIRST_PHASE(InplaceDivs, struct tensor *self, struct scalar *divisor) {
    PLAN(InplaceDivs, map(over_constant, (tensor_inputs){self}, divisor->value, self));
}

FIRST_PHASE(InplaceAddcdiv, struct tensor *self, struct tensor *dividend, struct tensor *divisor,
            struct scalar *factor) {
    PLAN(InplaceAddcdiv, map(plus_quotient, (tensor_inputs){self, dividend, divisor}, factor->value, self));
}

FIRST_PHASE(ForeachZeroInplace, struct list *selves) {
    PLAN(ForeachZeroInplace, map_each(constant, (list_inputs){NULL}, 0, selves));
}

FIRST_PHASE(ForeachMulScalarV2, struct list *inputs, struct scalar *factor, struct list *outputs) {
    PLAN(ForeachMulScalarV2, map_each(times_constant, (list_inputs){inputs}, factor->value, outputs));
}

FIRST_PHASE(ForeachAddScalarV2, struct list *inputs, struct scalar *addend, struct list *outputs) {
    PLAN(ForeachAddScalarV2, map_each(plus_constant, (list_inputs){inputs}, addend->value, outputs));
}

FIRST_PHASE(ForeachLerpScalar, struct list *starts, struct list *ends, struct scalar *weight, struct list *outputs) {
    PLAN(ForeachLerpScalar, map_each(interpolated, (list_inputs){starts, ends}, weight->value, outputs));
}

FIRST_PHASE(ForeachAddcmulScalarV2, struct list *inputs, struct list *left, struct list *right, struct scalar *factor,
            struct list *outputs) {
    PLAN(ForeachAddcmulScalarV2, map_each(plus_product, (list_inputs){inputs, left, right}, factor->value, outputs));
}

FIRST_PHASE(ForeachSqrt, struct list *inputs, struct list *outputs) {
    PLAN(ForeachSqrt, map_each(square_root, (list_inputs){inputs}, 0, outputs));
}

static struct calculation *with_own_constants(struct calculation *first, const struct list *scalars) {
    size_t item = 0;
    for (struct calculation *calculation = first; calculation != NULL; calculation = calculation->next) {
        calculation->constants[0] = scalars->items[item++].scalar->value;
    }
    return first;
}

FIRST_PHASE(ForeachDivScalarList, struct list *inputs, struct list *divisors, struct list *outputs) {
    PLAN(ForeachDivScalarList,
         with_own_constants(map_each(over_constant, (list_inputs){inputs}, 0, outputs), divisors));
}
