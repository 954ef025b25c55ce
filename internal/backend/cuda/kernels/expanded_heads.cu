// What latent attention needs to run as ordinary attention, one head at a time. A head's row has its key, the rotated key, zeros up to
// EXPANDED_HEAD, and then its value.
#include "product.cuh"
#include "tile.cuh"

EXPORT constexpr int EXPANDED_HEAD = 256;

struct Transposition {
  Matrix from;  // a stack of LATENT rows each
  char* to;     // as bfloat16, in the common layout
  int slices;   // of a row of `from`
};

// The keys' matrices are stored for absorbing them into queries. A warp for each tile. Grid: runs of 4 tiles, heads.
KERNEL(128, transpose_matrices, Transposition) {
  constexpr int TO_SLICES = LATENT / SLICE_COLUMNS;
  pdl_begin();
  const char* chunk = args.from.chunk(blockIdx.y, 4 * blockIdx.x + warp_id(), 0);
  char* to = args.to + (blockIdx.y * 4 * args.slices * TO_SLICES + blockIdx.x) * Unscaled::BYTES + 512 * warp_id();
  with_format(args.from.type, [&](auto format) {
    using Format = decltype(format);
    for (int first = 0; first < args.slices; first += Format::SLICES, chunk += Format::BYTES) {
      typename Format::Header header = {};
      Format::load_header(header, chunk, true);
      const typename Format::Scales scales = Format::decode_scales(header);
#pragma unroll 1
      for (int i = 0; i < Format::SLICES && first + i < args.slices; i++) {
        typename Format::Slice slice = {};
        uint32_t a[16];
        Format::load_slice(slice, chunk, i, true);
        Format::unpack(slice, scales, i, a);
#pragma unroll
        for (uint32_t& pair : a) pair = multiply_pair(pair, exact_pair(Format::GAIN));
#pragma unroll
        for (int n = 0; n < 16; n += 4, to += TO_SLICES * Unscaled::BYTES) store_by_lane(to, uint4{transposed(a[n]), transposed(a[n + 2]), transposed(a[n + 1]), transposed(a[n + 3])});
      }
    }
  });
}

struct QueryJoining {
  const bf16 *queries, *absorbed;  // as in LatentRows
  bf16* joined;                    // [token][head][EXPANDED_HEAD]
  int query_stride, absorbed_stride, joined_stride;
  int first_token, heads, nope, rope;
};

// Puts each head's query beside its rotated part. A block for each token.
KERNEL(256, join_queries, QueryJoining) {
  const size_t token = args.first_token + blockIdx.x;
  const int column = 8 * lane_id();
  pdl_begin();
  for (int head = threadIdx.x / 32; head < args.heads && column < args.nope + args.rope; head += 8) {
    const bf16* from = column < args.nope ? args.queries + token * args.query_stride + head * (args.nope + args.rope)
                                          : args.absorbed + token * args.absorbed_stride + head * LATENT_ROW + LATENT - args.nope;
    *reinterpret_cast<uint4*>(args.joined + token * args.joined_stride + head * EXPANDED_HEAD + column) = *reinterpret_cast<const uint4*>(from + column);
  }
}

struct LatentGathering {
  const char* cache;
  const int* pages;
  bf16* latents;  // [key][LATENT]
  bf16* rotated;  // in the first row of a head; null if there is no rotated key
  int count, row_bytes, fp8;
};

// Copies a sequence's latents out of their pages as bfloat16, and its rotated keys, which all heads share. A warp for each key.
KERNEL(256, gather_latents, LatentGathering) {
  const size_t key = 8 * blockIdx.x + warp_id();
  const int lane = lane_id();
  pdl_begin();
  if (key >= args.count) return;
  const char* row = args.cache + (static_cast<size_t>(args.pages[key / PAGE_SIZE]) * PAGE_SIZE + key % PAGE_SIZE) * args.row_bytes;
  const uint4* from = reinterpret_cast<const uint4*>(row);
  uint4 *to = reinterpret_cast<uint4*>(args.latents + key * LATENT) + 2 * lane, first, second;
  if (args.fp8) expand_codes(from[lane], reinterpret_cast<const uint32_t*>(row + FP8_SCALES_AT)[lane / 8], &first, &second);
  else first = from[2 * lane], second = from[2 * lane + 1];
  if (args.rotated && lane < 8) reinterpret_cast<uint4*>(args.rotated + key * 2 * EXPANDED_HEAD)[lane] = from[(args.fp8 ? FP8_ROPE_AT : 2 * LATENT) / 16 + lane];
  to[0] = first, to[1] = second;
}
