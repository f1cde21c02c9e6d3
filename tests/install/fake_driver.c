// As much of libcuda.so.1 as is asked before CuPy is imported. The environment says how it answers.
#include <stdio.h>
#include <stdlib.h>

static int setting(const char* name) {
    const char* value = getenv(name);
    return value ? atoi(value) : 0;
}

int cuDriverGetVersion(int* version) {
    *version = setting("FAKE_VERSION");
    return setting("FAKE_VERSION_STATUS");
}

int cuInit(unsigned flags) {
    fputs("cuInit was called\n", stderr);
    return flags ? 1 : setting("FAKE_INIT_STATUS");
}

int cuGetErrorName(int status, const char** name) {
    *name = status == 802 ? "CUDA_ERROR_SYSTEM_NOT_READY" : NULL;
    return *name == NULL;
}
