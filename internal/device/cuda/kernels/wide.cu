// The wide product, summing all columns in one run.
#include "wide.cuh"

KERNEL(32 * WARPS, wide_product, Product) { run_wide<false>(args); }
