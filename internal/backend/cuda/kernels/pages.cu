// Copies whole pages of the KV cache, to and from the staging memory in which each is contiguous.
#include "hardware.cuh"

EXPORT constexpr int MAX_PAGE_COPIES = 256, PAGE_COPY_THREADS = 256;

// One operation's part of a page. Both numbers are multiples of 16.
struct PageRegion {
  int offset, bytes;
};

// A negative page is the complement of one in the staging memory.
struct PagePair {
  int from, to;
};

// In the cache a region's pages lie together, from pages * offset on. In the staging memory a page's regions lie together.
struct PageCopy {
  char *cache, *staging;
  const PageRegion* regions;
  int pages, page_bytes;
  PagePair copies[MAX_PAGE_COPIES];  // none writes a page that another reads or writes
};

// Grid: copies, regions. It is launched without PDL.
KERNEL(PAGE_COPY_THREADS, copy_pages, PageCopy) {
  constexpr int LOADS = 8;  // in flight together
  const PageRegion region = args.regions[blockIdx.y];
  const auto place = [&](int page) {
    return reinterpret_cast<uint4*>(page < 0 ? args.staging + static_cast<size_t>(~page) * args.page_bytes + region.offset
                                             : args.cache + static_cast<size_t>(args.pages) * region.offset + static_cast<size_t>(page) * region.bytes);
  };
  const uint4* from = place(args.copies[blockIdx.x].from);
  uint4* to = place(args.copies[blockIdx.x].to);
  const int count = region.bytes / 16;
  for (int first = threadIdx.x; first < count; first += LOADS * PAGE_COPY_THREADS) {
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (first + i * PAGE_COPY_THREADS < count) loaded[i] = from[first + i * PAGE_COPY_THREADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (first + i * PAGE_COPY_THREADS < count) to[first + i * PAGE_COPY_THREADS] = loaded[i];
  }
}
