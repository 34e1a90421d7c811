/* The parts of XLA's foreign function interface that the handler uses. Declaring them here keeps
   jaxlib out of the build. tests/jax_adapter/test_jax_ffi.py compares each field and constant with
   the header that jaxlib ships, so the fields keep XLA's names. */
#ifndef FD_XLA_INTERFACE_H
#define FD_XLA_INTERFACE_H

#include <stddef.h>
#include <stdint.h>

/* The newest version against which the test has passed. XLA supports a version for 12 months. */
enum { XLA_MAJOR_VERSION = 0, XLA_MAX_MINOR_VERSION = 6 };

enum { XLA_METADATA = 1, XLA_EXECUTE = 3 };
enum { XLA_INVALID_ARGUMENT = 3, XLA_RESOURCE_EXHAUSTED = 8 };
enum { XLA_PRED = 1, XLA_F16 = 10, XLA_F32 = 11, XLA_F64 = 12, XLA_BF16 = 16 };

typedef struct {
    size_t struct_size;
    int type;
    void *next;
} xla_extension;

typedef struct {
    size_t struct_size;
    xla_extension *extension_start;
    int major_version, minor_version;
} xla_version;

typedef struct {
    size_t struct_size;
    xla_version api_version;
    uint32_t traits;
} xla_metadata;

typedef struct {
    xla_extension extension_base;
    xla_metadata *metadata;
} xla_metadata_extension;

typedef struct {
    size_t struct_size;
    xla_extension *extension_start;
    const char *message;
    int errc;
} xla_error_arguments;

typedef struct {
    size_t struct_size;
    xla_extension *extension_start;
    xla_version api_version;
    const void *internal_api;
    void *(*create_error)(xla_error_arguments *);
} xla_api;

typedef struct {
    size_t struct_size;
    xla_extension *extension_start;
    int dtype;
    void *data;
    int64_t rank, *dims;
} xla_buffer;

/* Arguments or results. */
typedef struct {
    size_t struct_size;
    xla_extension *extension_start;
    int64_t size;
    int *types;
    xla_buffer **buffers;
} xla_buffers;

typedef struct {
    int dtype;
    size_t size;
    const int64_t *data;
} xla_array;

typedef struct {
    const char *ptr;
    size_t len;
} xla_string;

typedef struct {
    size_t struct_size;
    xla_extension *extension_start;
    int64_t size;
    int *types;
    xla_string **names;
    xla_array **attrs;
} xla_attributes;

typedef struct {
    size_t struct_size;
    xla_extension *extension_start;
    const xla_api *api;
    void *ctx;
    int stage;
    xla_buffers args, rets;
    xla_attributes attrs;
} xla_frame;

#endif
