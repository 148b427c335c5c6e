// Creates and destroys argument objects.
#include "operators/arguments.h"

#include <stdlib.h>
#include <string.h>

EXPORT struct tensor *aclCreateTensor(const int64_t *sizes, uint64_t rank, int type, const int64_t *strides,
                                      int64_t offset, UNUSED int format, UNUSED const int64_t *storage_sizes,
                                      UNUSED uint64_t storage_rank, float *base) {
    if (rank > DIMENSION_LIMIT) {
        return NULL;
    }
    struct tensor tensor = {.data = base + offset, .type = type, .rank = rank};
    for (size_t dimension = 0; dimension < rank; dimension++) {
        tensor.sizes[dimension] = sizes[dimension];
        tensor.strides[dimension] = strides[dimension];
    }
    return duplicate(&tensor, sizeof tensor);
}

static double read_number(const void *value, int type) {
    switch (type) {
    case ACL_FLOAT:
        return *(const float *)value;
    case ACL_INT32:
        return *(const int32_t *)value;
    case ACL_INT64:
        return *(const int64_t *)value;
    case ACL_DOUBLE:
        return *(const double *)value;
    case ACL_BOOL:
        return *(const bool *)value;
    default:
        return 0;
    }
}

EXPORT struct scalar *aclCreateScalar(const void *value, int type) {
    return duplicate(&(struct scalar){read_number(value, type)}, sizeof(struct scalar));
}

static struct list *create_list(const void *items, uint64_t count) {
    struct list *list = allocate(sizeof *list + count * sizeof list->items[0]);
    list->count = count;
    if (count > 0) {
        memcpy(list->items, items, count * sizeof list->items[0]);
    }
    return list;
}

static int destroy_list_and_items(struct list *list) {
    for (size_t index = 0; list != NULL && index < list->count; index++) {
        free(list->items[index].tensor);
    }
    free(list);
    return 0;
}

EXPORT struct list *aclCreateIntArray(const int64_t *items, uint64_t count) {
    return create_list(items, count);
}

EXPORT struct list *aclCreateTensorList(struct tensor *const *items, uint64_t count) {
    return create_list(items, count);
}

EXPORT struct list *aclCreateScalarList(struct scalar *const *items, uint64_t count) {
    return create_list(items, count);
}

// No operator here reads arrays of floats or of booleans.
EXPORT struct list *aclCreateFloatArray(UNUSED const float *items, UNUSED uint64_t count) {
    return create_list(NULL, 0);
}

EXPORT struct list *aclCreateBoolArray(UNUSED const bool *items, UNUSED uint64_t count) {
    return create_list(NULL, 0);
}

EXPORT int aclDestroyTensorList(struct list *list) {
    return destroy_list_and_items(list);
}

EXPORT int aclDestroyScalarList(struct list *list) {
    return destroy_list_and_items(list);
}

#define DEFINE_DESTROY(name)        \
    EXPORT int name(void *object) { \
        free(object);               \
        return 0;                   \
    }

DEFINE_DESTROY(aclDestroyTensor)
DEFINE_DESTROY(aclDestroyScalar)
DEFINE_DESTROY(aclDestroyIntArray)
DEFINE_DESTROY(aclDestroyFloatArray)
DEFINE_DESTROY(aclDestroyBoolArray)
