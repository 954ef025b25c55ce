// GEMM, summing all columns in one run.
#include "gemm_common.cuh"

// On Hopper it is given twice GEMM_SHARED_BYTES.
KERNEL(32 * GEMM_WARPS, gemm, Product) { run_gemm<CommonFormats<HAS_WGMMA ? 4 : 2>, false>(args); }
