// The common layout of a weight matrix in GPU memory, and what the block formats share.
//
// At load, pack_matrix rearranges the file's weights, changing none, into the order in which tensor cores want them.
// A matrix is cut into tiles of 16 rows, a tile into chunks, and a chunk into slices of 64 columns. A warp reads a
// slice with coalesced loads, after which each lane holds just the weights of its own 16 mma operand registers.
// Register i of lane l is the pair of columns from 8*(i/2) + 2*(l%4) of row l/4 + 8*(i%2).
//
// A format is a struct with:
//   SLICES, BYTES       the slices and the bytes of a chunk
//   value(row, column)  one weight, exactly, from the file's layout
//   pack(source, chunk) writes this lane's part of a chunk
//   Header, load_header the chunk's scales as stored; Scales, decode_scales: ready for use
//   Slice, load_slice   this lane's part of a slice
//   unpack(slice, scales, index, a)  the 16 registers, as bfloat16 pairs of weight / GAIN
// The loads take a pointer to the chunk, or SharedBytes. For products in integers, it has:
//   GROUP                            the columns that share a scale; 0 for floats, which have none of the rest
//   bytes(slices, quarter, run)      for each row, a lane's four codes among 16 columns of a quarter of the chunk
//   affine(header, group, row)       what those codes stand for, in quarter l%4
#pragma once

#include "../hardware.cuh"
#include "types.cuh"

EXPORT constexpr int TILE_ROWS = 16, SLICE_COLUMNS = 64;
constexpr int CHUNK_COLUMNS = 4 * SLICE_COLUMNS;  // of the widest

// A code below 256, read as a bfloat16, is code * 2^-133. So one multiply-add makes it a weight, with no conversion.
// Scales have no room for all of 2^133: they take LIFT, and the weights come out small by SHRINK, until the sums end.
constexpr float LIFT = 0x1p101f, SHRINK = 0x1p-32f;

// weight = step * code + offset.
struct Dequantiser {
  float step, offset;
};

// The two rows of the file that a lane packs, and where in them the chunk starts.
struct PackSource {
  const uint8_t* rows[2];
  int first_column, columns;

  // The column of the first (half 0) or second (half 1) value of register i in a slice.
  DEVICE int column(int slice, int i, int half) const {
    return first_column + SLICE_COLUMNS * slice + 8 * (i / 2) + 2 * (lane_id() % 4) + half;
  }

  // A word of COUNT registers from `first` on. field(n, code) gives the bits for the first value of the nth. The second's lie
  // 16 higher, so that one shift and one mask extract both.
  template <class Format, int COUNT, class Field>
  DEVICE uint32_t gather(int slice, int first, Field field) const {
    uint32_t word = 0;
#pragma unroll
    for (int n = 0; n < 2 * COUNT; n++) {
      const int i = first + n / 2, half = n % 2, at = column(slice, i, half);
      word |= field(n / 2, at < columns ? Format::code(i % 2 ? rows[1] : rows[0], at) : 0) << 16 * half;
    }
    return word;
  }

  // Four such words.
  template <class Format, int COUNT, class Field>
  DEVICE uint4 gather4(int slice, int first, Field field) const {
    const auto word = [&](int n) { return gather<Format, COUNT>(slice, first + n * COUNT, field); };
    return {word(0), word(1), word(2), word(3)};
  }
};

// A chunk that has been copied to shared memory.
struct SharedBytes {
  const char* at;

  DEVICE SharedBytes operator+(int bytes) const { return {at + bytes}; }
};

template <class T>
DEVICE void load_weights(T& v, SharedBytes from, int) { v = *reinterpret_cast<const T*>(from.at); }

// Stores one value for each lane, side by side.
template <class T>
DEVICE void store_by_lane(char* to, T value) { reinterpret_cast<T*>(to)[lane_id()] = value; }

// Blocks in a file are aligned to 2 bytes.
DEVICE uint32_t read_u16(const uint8_t* at) { return *reinterpret_cast<const uint16_t*>(at); }
DEVICE uint32_t read_u32(const uint8_t* at) { return read_u16(at) | read_u16(at + 2) << 16; }
DEVICE float half_value(uint32_t bits) { return __half2float(__ushort_as_half(static_cast<uint16_t>(bits))); }

// The four lanes that share two rows each decode a quarter of a chunk's scales, and pass them round.
template <class T>
DEVICE T from_quad(T value, int member) { return __shfl_sync(ALL_LANES, value, member, 4); }

// As that, but the compiler may merge calls that are alike.
DEVICE float from_quad_once(float value, int member) {
  asm("shfl.sync.idx.b32 %0, %0, %1, 0x1c1f, 0xffffffff;" : "+f"(value) : "r"(member));
  return value;
}

// Constant pairs. 128 is the bfloat16 whose last mantissa bit is worth 1: a code below 128 put there adds to it.
constexpr uint32_t PAIR_128 = 0x43004300, PAIR_MINUS_ZERO = 0x80008000;

// The pair of a power of 2, whose bfloat16 is the upper half of its float.
DEVICE uint32_t exact_pair(float x) { return (__float_as_uint(x) >> 16) * 0x00010001; }

DEVICE uint32_t multiply_pair(uint32_t a, uint32_t b) { return fma_pair(a, b, PAIR_MINUS_ZERO); }

// A constant that the assembler cannot see through, since blocks have one row of threads. An instruction takes only
// one constant, and it would make a second anew for each use.
DEVICE uint32_t held(uint32_t constant) { return constant + threadIdx.y; }

// Moves the bit at `from` to `to`, and the others with it.
DEVICE uint32_t moved(uint32_t word, int from, int to) { return from < to ? word << (to - from) : word >> (from - to); }
