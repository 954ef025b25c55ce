// The wide product, summing the columns in the thin kernel's parts. It is a module of its own so that the driver can
// compile the two side by side.
#include "wide_common.cuh"

KERNEL(32 * WARPS, wide_split_product, Product) { run_wide<CommonFormats, true>(args); }
