// Opens the libraries underneath: from ASCEND_HOME_PATH when they are there, whatever the job has mapped.
#include "mspti/internal.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *open_library(const char *library) {
    const char *home = getenv("ASCEND_HOME_PATH");
    if (home != NULL && *home != '\0') {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/lib64/%s", home, library);
        if (access(path, R_OK) == 0) {
            return dlopen(path, RTLD_LAZY);
        }
    }
    return dlopen(library, RTLD_LAZY);
}

void *optional_lower_function(const char *library, const char *name) {
    void *handle = open_library(library);
    return handle != NULL ? dlsym(handle, name) : NULL;
}

void *lower_function(const char *library, const char *name) {
    void *function = optional_lower_function(library, name);
    if (function == NULL) {
        fprintf(stderr, "stand-in libmspti: uncaught exception: %s is not in %s\n", name, library);
        abort();
    }
    return function;
}
