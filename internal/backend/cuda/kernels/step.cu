// What comes before a step's operations. As commands of their own, a copy, a clearing and a store would leave the GPU idle for longer.
#include "hardware.cuh"

struct StepStart {
  const char* pinned;  // the step's description
  char* description;
  uint32_t* mail;      // to be cleared
  uint32_t* counter;   // of the steps, for barriers between ranks; or null
  uint32_t step;
  int pieces, mail_pieces;
};

// Neither this nor the next kernel may start early. Grid: runs of pieces.
KERNEL(256, start_step, StepStart) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint4 piece = index < args.pieces ? __ldcv(reinterpret_cast<const uint4*>(args.pinned) + index) : uint4{};
  if (index == 0 && args.counter) *args.counter = args.step;
  if (index < args.mail_pieces) reinterpret_cast<uint4*>(args.mail)[index] = {};
  if (index < args.pieces) reinterpret_cast<uint4*>(args.description)[index] = piece;
}
