// The wide product, summing all columns in one run.
#include "wide_common.cuh"

KERNEL(32 * WARPS, wide_product, Product) { run_wide<CommonFormats, false>(args); }
