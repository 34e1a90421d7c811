/* The name of each mode, and the constants that it applies to kept and dropped values. */
#include <math.h>

#include "fastdrop.h"

const char *fd_get_mode_name(int mode) {
    switch (mode) {
    case FD_INVERTED: return "inverted";
    case FD_CLASSIC: return "classic";
    case FD_UNSCALED: return "unscaled";
    case FD_ALPHA: return "alpha";
    default: return NULL;
    }
}

fd_arithmetic fd_get_arithmetic(fd_config config, bool backward) {
    const double selu_saturation = -1.7580993408473766, p = config.p;
    fd_arithmetic result = {.scale = 1};
    if (!config.training) {
        if (config.mode == FD_CLASSIC) result.scale = 1 - p;
    } else if (config.mode == FD_INVERTED && p < 1) {
        result.scale = 1 / (1 - p);
    } else if (config.mode == FD_ALPHA && p < 1) {
        result.scale = 1 / sqrt((1 - p) * (1 + p * selu_saturation * selu_saturation));
        if (backward) return result;
        result.has_shift = true;
        result.shift = -result.scale * selu_saturation * p;
        result.fill = selu_saturation * result.scale + result.shift;
    }
    return result;
}
