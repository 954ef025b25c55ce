// How kernels send to other ranks, and wait for them.
//
// A kernel sends by storing through an Outbox, and waits for nobody. Whichever kernel reads the messages first passes the
// Inbox's barrier. Where the messages go by NCCL, or a kernel of its own has waited, that barrier has no members.
//
// In decode some messages are polled instead: a word of zero has not arrived, and the reader clears what it has read. The
// reader need not wait for the sending kernel to end, if that lets it start only after its own pdl_wait.
#pragma once

#include "hardware.cuh"

EXPORT constexpr int MAX_RANKS = 16, POLLING_BLOCKS = 384, COLLECTIVE_THREADS = 256, POLLING_WARPS = 3072;
static_assert(32 * POLLING_WARPS == POLLING_BLOCKS * COLLECTIVE_THREADS);

// What only this rank uses.
struct PeerState {
  uint32_t step;                     // set before each one
  int broken;                        // a wait has timed out, so later ones need not
  uint32_t rounds[POLLING_WARPS];    // of polling_all_reduce
};

// Bounds the waits for other ranks.
struct Watchdog {
  PeerState* state;
  int* missing;      // in host memory: 1 plus the rank that a wait timed out on
  uint64_t timeout;  // nanoseconds

  // What a waiting thread keeps between its polls.
  struct Patience {
    uint64_t since = 0;
    uint32_t polls = 0;

    DEVICE bool due() { return ++polls % 256 == 0; }
  };

  // Says whether to give up on a rank. It seldom looks, since the clock is slow, and all threads would queue for one flag.
  DEVICE bool expired(Patience& patience, int rank) const { return patience.due() && overdue(patience, rank); }

  // Looks now.
  DEVICE bool overdue(Patience& patience, int rank) const {
    if (patience.since == 0) patience.since = nanoseconds();
    if (*static_cast<volatile int*>(&state->broken)) return true;
    if (nanoseconds() - patience.since <= timeout) return false;
    state->broken = 1, *missing = 1 + rank;
    return true;
  }
};

// A meeting of consecutive ranks, after which each sees what the others' earlier kernels have sent it. A flag holds the
// step and the index of its sender's latest barrier, which only rise.
struct Barrier {
  uint64_t* signals[MAX_RANKS];  // this rank's flag at each member
  uint64_t* flags;               // each member's flag here
  Watchdog watchdog;
  int first_rank, members, index;

  // The whole block calls it, after pdl_wait. The grid's first block must.
  DEVICE void pass() const {
    if (members == 0) return;
    if (threadIdx.x < members) {
      const uint64_t mine = static_cast<uint64_t>(watchdog.state->step) << 32 | index;
      if ((blockIdx.x | blockIdx.y | blockIdx.z) == 0) asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(signals[threadIdx.x]), "l"(mine) : "memory");
      uint64_t seen;
      Watchdog::Patience patience;
      do asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(seen) : "l"(flags + threadIdx.x) : "memory");
      while (static_cast<int64_t>(seen - mine) < 0 && !watchdog.expired(patience, first_rank + threadIdx.x));
    }
    __syncthreads();
  }
};

// Stores that cost no branch, and that a poll on any GPU may meet.
#define STORE_IF(type, values, wanted) "{ .reg .pred p; setp.ne.b32 p, " wanted ", 0; @p st.relaxed.sys.global." type " [%0], " values "; }"
DEVICE void store_if(void* to, uint32_t word, int wanted) { asm volatile(STORE_IF("u32", "%1", "%2") ::"l"(to), "r"(word), "r"(wanted) : "memory"); }
DEVICE void store_if(void* to, uint2 words, int wanted) { asm volatile(STORE_IF("v2.u32", "{%1,%2}", "%3") ::"l"(to), "r"(words.x), "r"(words.y), "r"(wanted) : "memory"); }

DEVICE void store_if(void* to, uint4 words, int wanted) {
  asm volatile(STORE_IF("v4.u32", "{%1,%2,%3,%4}", "%5") ::"l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(wanted) : "memory");
}

// Where this rank's message to each member goes.
struct Outbox {
  char* to[MAX_RANKS];
  int members, own;

  // Ranks start with different members, so that they do not all write to one link at once.
  DEVICE int member(int turn) const { return own + 1 + turn - (own + 1 + turn >= members ? members : 0); }

  // As broadcast, for a polled message. Its few words need no turns, and so no lookups.
  DEVICE void post_to_all(int index, uint2 words, bool wanted) const {
#pragma unroll
    for (int i = 0; i < MAX_RANKS; i++) {
      if (i == MAX_RANKS / 2 && members <= i) break;
      store_if(reinterpret_cast<uint2*>(to[i]) + index, words, wanted && i < members);
    }
  }

  template <class T>
  DEVICE void broadcast(size_t index, T value) const {
    for (int turn = 0; turn < members; turn++) reinterpret_cast<T*>(to[member(turn)])[index] = value;
  }
};

// Rows to be sent in pieces of 16 bytes.
struct Sending {
  Outbox outbox;
  const char* rows;
  int row_bytes;      // from one to the next
  int count, pieces;  // of rows, and of pieces in a row of a message
  int width;          // pieces in a whole row
};

// Has the kernel that makes a rank's part of a sum send each member its slice, so that they travel while it works.
struct Scatter {
  Outbox outbox;      // with no members, nothing is sent
  int rows, columns;  // in a slice, which has all of one or of the other

  DEVICE void send(int row, int column, float4 v, int valid) const {
    if (outbox.members == 0 || valid <= 0) return;
    const int down = small_quotient(row, rows), across = small_quotient(column, columns);
    reinterpret_cast<uint2*>(outbox.to[down + across])[((row - down * rows - across) * columns + column) / 4] = narrow(v);
  }
};

// A word of a polled message. Zero becomes a pair of minus zeros, which as a float is as good as zero too.
DEVICE uint32_t never_zero(uint32_t word) { return word ? word : 0x80008000; }
DEVICE uint2 never_zero(uint2 words) { return {never_zero(words.x), never_zero(words.y)}; }

DEVICE bool has_come(uint2 words) { return min(words.x, words.y) != 0; }
DEVICE bool has_come(uint4 words) { return min(min(words.x, words.y), min(words.z, words.w)) != 0; }

DEVICE uint32_t poll(const uint32_t* at) {
  uint32_t word;
  asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(word) : "l"(at) : "memory");
  return word;
}

DEVICE uint2 poll(const uint2* at) {
  uint2 words;
  asm volatile("ld.relaxed.sys.v2.u32 {%0,%1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(at) : "memory");
  return words;
}

DEVICE uint4 poll(const uint4* at) {
  uint4 words;
  asm volatile("ld.relaxed.sys.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(at) : "memory");
  return words;
}

// These leave the words as they were unless they are wanted. The last is for what this GPU writes.
DEVICE void poll_if(uint32_t& word, const uint32_t* at, int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.sys.global.u32 %0, [%1]; }" : "+r"(word) : "l"(at), "r"(wanted) : "memory");
}

DEVICE void poll_if(uint2& words, const uint2* at, int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.sys.global.v2.u32 {%0,%1}, [%2]; }" : "+r"(words.x), "+r"(words.y) : "l"(at), "r"(wanted) : "memory");
}

DEVICE void poll_if(uint4& words, const uint4* at, int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(at), "r"(wanted) : "memory");
}

// Run by a warp. Loads the words at place(i) for each i that is wanted, and again until all have come if they are mail.
template <int N, class Place, class Wanted>
DEVICE void receive(uint4 (&words)[N], bool mailed, Place place, Wanted wanted) {
  bool missing[N], any;
#pragma unroll
  for (int i = 0; i < N; i++) words[i] = {}, missing[i] = wanted(i);
  do {
    any = false;
#pragma unroll
    for (int i = 0; i < N; i++) poll_if(words[i], reinterpret_cast<const uint4*>(place(i)), missing[i]);
#pragma unroll
    for (int i = 0; i < N; i++) any |= missing[i] &= !has_come(words[i]);
  } while (mailed && __any_sync(ALL_LANES, any));
}

// Where the parts of a polled sum go. A thread of polling_all_reduce has four columns. The slots have two halves, which each of its
// warps uses in turn. A half is written again two sums later at the earliest, when its reader has long cleared it.
struct PolledSum {
  Outbox outbox;  // with no members, nothing is sent
  PeerState* state;
  int row_blocks;
  int slice;      // for two shots, the threads of a block whose columns one rank adds up; 0 for one shot

  DEVICE int block(int row, int column) const { return row * row_blocks + column / (4 * COLLECTIVE_THREADS); }
  DEVICE int owner(int column) const { return slice ? small_quotient(column / 4 % COLLECTIVE_THREADS, slice) : 0; }
  DEVICE uint32_t& round(int row, int column) const { return state->rounds[row * row_blocks * (COLLECTIVE_THREADS / 32) + column / 128]; }

  DEVICE int place(int row, int column, uint32_t round) const {
    return (2 * block(row, column) + round % 2) * COLLECTIVE_THREADS + column / 4 % COLLECTIVE_THREADS - owner(column) * slice;
  }

  // Sends four columns of this rank's part.
  DEVICE void send(int row, int column, uint32_t round, uint2 pairs) const {
    if (slice) reinterpret_cast<uint2*>(outbox.to[owner(column)])[place(row, column, round)] = never_zero(pairs);
    else outbox.post_to_all(place(row, column, round), never_zero(pairs), true);
  }
};

// The message from each member.
struct Inbox {
  const char* slots;
  uint64_t slot_bytes;
  Barrier barrier;

  template <class T>
  DEVICE const T* from(int member) const { return reinterpret_cast<const T*>(slots + member * slot_bytes); }
};
