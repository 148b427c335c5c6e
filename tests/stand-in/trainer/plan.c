// Scales the shape of a real AlexNet step to the options.
//
// The host issues all its work in the first two fifths of the step. The all-reduces begin during the backward
// pass and last until nearly the end, and the optimizer's kernels, which wait for them, come last.
#include "trainer/plan.h"

#include "trainer/options.h"

#include <string.h>

// Shares of a step's time.
#define LOADER_SHARE 0.12
#define FORWARD_SHARE 0.10
#define BACKWARD_SHARE 0.14
#define UPDATE_SHARE 0.04
#define KERNEL_SHARE 0.072
#define KERNEL_SHARE_WITHOUT_COLLECTIVES 0.86
#define OTHER_COLLECTIVE_SHARE 0.005
// Kernels first fill the gaps that the host leaves, so they must grow by this much more than they are to delay.
#define SLOW_DEVICE_SLACK 0.5

// Shares of a step's kernels; the optimizers have the rest.
#define FORWARD_KERNELS 0.30
#define BACKWARD_KERNELS 0.45
#define UPDATE_KERNELS (1 - FORWARD_KERNELS - BACKWARD_KERNELS)
// How far into the last backward pass the first all-reduce is issued.
#define FIRST_ALL_REDUCE 0.6

#define HOST_BOUND_OPERATOR_TIME (4 * MICROSECOND)
#define HOST_BOUND_COLLECTIVE_TIME (10 * MICROSECOND)
#define TILING_KEY_COUNT 11

struct quantile {
    double fraction;
    double microseconds;
};

static const struct quantile kernel_times[] = {{0, 1.2},   {0.1, 1.7}, {0.25, 8.9}, {0.5, 17},
                                               {0.75, 32}, {0.9, 104}, {0.99, 625}, {1, 707}};
#define MEAN_KERNEL_MICROSECONDS 60.0
static const struct quantile host_times[] = {{0, 10}, {0.1, 12}, {0.5, 31}, {0.7, 60}, {0.9, 853}, {1, 1500}};
static const struct {
    uint64_t count;
    double milliseconds;
} all_reduce_shapes[] = {{4097000, 79}, {16781312, 2.3}, {37752832, 2.4}, {2469696, 22}};

struct planner {
    struct plan plan;
    double step_time;
    // From the microseconds of kernel_times to this plan's nanoseconds.
    double kernel_scale;
    size_t kernel_count;
    size_t operation_count;
    void (*compute)(void *, bool);
    void *data;
};

// Multiples of the golden ratio cover a distribution evenly, however few are drawn.
static double draw(const struct quantile *quantiles, size_t position) {
    double fraction = (uint32_t)((position + 1) * UINT64_C(2654435769)) / 4294967296.0;
    while (quantiles[1].fraction < fraction) {
        quantiles++;
    }
    double between = (fraction - quantiles[0].fraction) / (quantiles[1].fraction - quantiles[0].fraction);
    return quantiles[0].microseconds + between * (quantiles[1].microseconds - quantiles[0].microseconds);
}

static struct kernel_function *make_function(struct planner *planner, const struct kernel_kind *kind) {
    struct kernel_function *function = allocate(sizeof *function);
    function->name = kind->name;
    function->type = kind->type;
    function->tiling_key = planner->kernel_count % TILING_KEY_COUNT;
    return function;
}

static size_t kernels_of(const struct operator_kind *kind) {
    size_t count = 0;
    while (count < LAUNCHES_PER_OPERATOR && kind->kernels[count].name != NULL) {
        count++;
    }
    return count;
}

static struct operation plan_operation(struct planner *planner, const struct operator_kind *kind) {
    struct operation operation = {.kind = kind, .executor.reusable = true};
    operation.host_time = draw(host_times, planner->operation_count++) * MICROSECOND;
    for (size_t index = 0; index < kernels_of(kind); index++) {
        struct planned_launch *launch = &operation.executor.launches[operation.executor.launch_count];
        struct kernel_function *function = make_function(planner, &kind->kernels[index]);
        uint64_t duration = later(draw(kernel_times, planner->kernel_count++) * planner->kernel_scale, MICROSECOND);
        if (kind->kernels[index].is_prologue) {
            launch->arguments.prologue = function;
            launch->arguments.prologue_duration = duration;
            continue;
        }
        launch->function = function;
        launch->arguments.duration = duration;
        launch->arguments.compute = planner->compute;
        launch->arguments.data = planner->data;
        operation.executor.launch_count++;
        planner->plan.launch_count++;
    }
    return operation;
}

static struct segment plan_segment(struct planner *planner, const struct phase *phase, size_t kernels, double time) {
    // No two operators without a kernel follow each other.
    struct segment segment = {.operations = allocate((2 * kernels + 1) * sizeof(struct operation))};
    double drawn_time = 0;
    for (size_t turn = 0; kernels > 0 || turn == 0; turn++) {
        const struct operator_kind *kind = &phase->operators[turn % phase->count];
        if (kernels_of(kind) <= kernels) {
            kernels -= kernels_of(kind);
            segment.operations[segment.count] = plan_operation(planner, kind);
            drawn_time += segment.operations[segment.count++].host_time;
        }
    }
    for (size_t index = 0; index < segment.count; index++) {
        uint64_t *host_time = &segment.operations[index].host_time;
        *host_time = options.host_bound ? HOST_BOUND_OPERATOR_TIME : (uint64_t)(*host_time * time / drawn_time);
    }
    return segment;
}

static struct segment *plan_phase(struct planner *planner, const struct phase *phase, size_t parts, size_t kernels,
                                  double share) {
    struct segment *segments = allocate(parts * sizeof *segments);
    for (size_t part = 0; part < parts; part++) {
        size_t own_kernels = kernels * (part + 1) / parts - kernels * part / parts;
        segments[part] = plan_segment(planner, phase, own_kernels, share * planner->step_time / parts);
    }
    return segments;
}

static void plan_all_reduces(struct planner *planner, double share) {
    size_t count = options.collectives;
    double total = 0;
    for (size_t index = 0; index < count; index++) {
        total += all_reduce_shapes[index % COUNT_OF(all_reduce_shapes)].milliseconds;
    }
    planner->plan.all_reduces = allocate(count * sizeof(struct all_reduce));
    for (size_t index = 0; index < count; index++) {
        size_t shape = index % COUNT_OF(all_reduce_shapes);
        uint64_t duration = share * planner->step_time * all_reduce_shapes[shape].milliseconds / total;
        planner->plan.all_reduces[index] =
            (struct all_reduce){all_reduce_shapes[shape].count, later(duration, HOST_BOUND_COLLECTIVE_TIME)};
    }
}

// Spreads the all-reduces from FIRST_ALL_REDUCE of the pass's host time to its end.
static void place_all_reduces(struct segment *backward) {
    uint64_t total = 1;
    for (size_t index = 0; index < backward->count; index++) {
        total += backward->operations[index].host_time;
    }
    uint64_t elapsed = 0;
    for (size_t index = 0; index < backward->count && options.collectives > 0; index++) {
        elapsed += backward->operations[index].host_time;
        double progress = ((double)elapsed / total - FIRST_ALL_REDUCE) / (1 - FIRST_ALL_REDUCE);
        backward->operations[index].all_reduces_due = progress < 0 ? 0 : 1 + progress * (options.collectives - 1);
    }
    backward->operations[backward->count - 1].all_reduces_due = options.collectives;
}

static double delay(bool slow, const char *cause, double slack) {
    return slow && strcmp(options.slow_cause, cause) == 0 ? options.slow_percent / 100.0 + slack : 0;
}

struct plan make_plan(bool slow, void (*compute)(void *, bool), void *data) {
    double step_time = options.host_bound ? 0 : options.step_ms * MILLISECOND;
    double kernel_share = options.collectives > 0 ? KERNEL_SHARE : KERNEL_SHARE_WITHOUT_COLLECTIVES;
    kernel_share += delay(slow, "device", SLOW_DEVICE_SLACK);
    // More work is more kernels of the usual length.
    size_t kernels = options.kernels * (1 + delay(slow, "work", SLOW_DEVICE_SLACK) / kernel_share);
    struct planner planner = {
        .step_time = step_time,
        .kernel_scale = kernel_share * step_time / (MEAN_KERNEL_MICROSECONDS * later(options.kernels, 1)),
        .compute = compute,
        .data = data,
    };
    struct plan *plan = &planner.plan;
    size_t batches = options.accumulate;
    plan->loader_time = (LOADER_SHARE + delay(slow, "loader", 0)) * step_time / batches;
    plan->other_collective_duration = later(OTHER_COLLECTIVE_SHARE * step_time, HOST_BOUND_COLLECTIVE_TIME);
    double forward_share = FORWARD_SHARE + delay(slow, "host", 0);
    double after_passes = 1 - LOADER_SHARE - FORWARD_SHARE - BACKWARD_SHARE;

    if (options.no_optimizer) {
        plan->forward = plan_phase(&planner, &forward_phase, 1, kernels, forward_share + BACKWARD_SHARE);
        plan_all_reduces(&planner, after_passes);
        return *plan;
    }
    size_t forward_kernels = kernels * FORWARD_KERNELS;
    size_t backward_kernels = kernels * BACKWARD_KERNELS;
    size_t update_kernels = kernels - forward_kernels - backward_kernels;
    plan->forward = plan_phase(&planner, &forward_phase, batches, forward_kernels, forward_share);
    plan->backward = plan_phase(&planner, &backward_phase, batches, backward_kernels, BACKWARD_SHARE);
    plan->update = plan_phase(&planner, &update_phase, options.optimizers, update_kernels, UPDATE_SHARE);
    place_all_reduces(&plan->backward[batches - 1]);
    double overlap = (1 - FIRST_ALL_REDUCE) * BACKWARD_SHARE / batches;
    plan_all_reduces(&planner, after_passes + overlap - UPDATE_KERNELS * KERNEL_SHARE);
    return *plan;
}
