// GEMM, summing all columns in one run. Hopper has gemm_loaded in its place.
#include "gemm_common.cuh"

KERNEL(32 * GEMM_WARPS, gemm, Product) { run_gemm<CommonFormats, false>(args); }
