// GEMM, summing the columns in GEMV's parts. It is a module of its own so that the driver can
// compile the two side by side.
#include "gemm_common.cuh"

KERNEL(32 * GEMM_WARPS, gemm_split_k, Product) { run_gemm<CommonFormats, true>(args); }
