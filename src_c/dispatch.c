/* Detects the backends that this CPU and its operating system support. */
#include "platform.h"

#include <stdatomic.h>

#include "backend.h"
#include "thread_pool.h"

extern const fd_backend fd_vaes_avx512, fd_vaes_avx2, fd_aesni_avx2, fd_neon_aes, fd_portable;
void fd_init_portable_tables(void);

static const fd_backend *backends[8]; /* Fastest first. */
static int backend_count;
static atomic_int current_index;

static void register_backend(const fd_backend *backend, bool is_supported) {
    if (is_supported) backends[backend_count++] = backend;
}

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all_flags(unsigned flags, unsigned required) {
    return (flags & required) == required;
}

static void register_hardware_backends(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
    unsigned eax, ebx, ecx, edx, os_saved_registers;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return;
    if (!has_all_flags(ecx, bit_OSXSAVE | bit_AVX | bit_AES | bit_F16C)) return;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return;
    __asm__ volatile("xgetbv" : "=a"(os_saved_registers), "=d"(edx) : "c"(0));

    bool vaes = has_all_flags(ecx, bit_VAES);
    bool avx2 =
        has_all_flags(os_saved_registers, YMM_STATE) && has_all_flags(ebx, bit_AVX2 | bit_BMI2);
    bool avx512 = avx2 && has_all_flags(os_saved_registers, ZMM_STATE) &&
                  has_all_flags(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ);
    register_backend(&fd_vaes_avx512, vaes && avx512);
    register_backend(&fd_vaes_avx2, vaes && avx2);
    register_backend(&fd_aesni_avx2, avx2);
}

#elif defined(__aarch64__)
static void register_hardware_backends(void) { register_backend(&fd_neon_aes, fd_arm_has_aes()); }

#else
static void register_hardware_backends(void) {}
#endif

void fd_init(void) {
    if (backend_count) return;
    fd_init_thread_pool();
    fd_init_portable_tables();
    register_hardware_backends();
    register_backend(&fd_portable, true);
}

const char *fd_get_backend_name(int index) {
    return index < backend_count ? backends[index]->name : NULL;
}

int fd_get_backend_index(void) { return current_index; }
void fd_set_backend_index(int index) { current_index = index; }
const fd_backend *fd_get_current_backend(void) { return backends[current_index]; }
