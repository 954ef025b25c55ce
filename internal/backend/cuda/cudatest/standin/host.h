// The machine that is played: its cards, its faults, and the GPUs' contexts.
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The codes of cuda.h.
enum Result {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209,
  PEER_ACCESS_UNSUPPORTED = 217, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
  PEER_ACCESS_ALREADY_ENABLED = 704, NOT_SUPPORTED = 801, STREAM_CAPTURE_UNSUPPORTED = 900,
};

#define API extern "C" Result
#define TRY(call) if (const Result result_ = (call)) return result_

Result misuse(Result result, const char* call, const std::string& what) {
  fprintf(stderr, "stand-in misused: %s: %s\n", call, what.c_str());
  return result;
}
#define REQUIRE(condition, result) if (!(condition)) return misuse(result, __func__, #condition)

// A fault of one link is on that from GPU 2 to GPU 5, and a fault of one card on GPU 5.
constexpr int GPUS = 8, SENDER = 2, VICTIM = 5;

bool has(const char* fault) { return (" " + std::string(getenv("STANDIN_FAULTS")) + " ").find(" " + std::string(fault) + " ") != std::string::npos; }
const bool NO_PEERS = has("no-peers"), LOSSY_LINK = has("lossy-link"), SLOW_LINKS = has("slow-links"), HUNG_LINK = has("hung-link"),
           NO_PEER_COPIES = has("no-peer-copies"), SLOW_STEPS = has("slow-steps"), HUNG_STEP = has("hung-step"),
           MEMORY_HELD = has("memory-held"), MEMORY_RUNS_OUT = has("memory-runs-out"), NO_PINNING = has("no-pinning"),
           NCCL_FAILS = has("nccl-fails"), NCCL_POISONS = has("nccl-poisons"), NCCL_HANGS = has("nccl-hangs"), NCCL_START_HANGS = has("nccl-start-hangs");

// The limits are those of the CUDA programming guide's table of compute capabilities.
struct Card { const char* name; int capability, multiprocessors, shared_bytes; size_t mebibytes; };
const Card CARDS[] = {
    {"Stand-in A100", 80, 108, 163 << 10, 81920}, {"Stand-in B200", 100, 148, 227 << 10, 183359}, {"Stand-in RTX PRO 6000", 120, 188, 99 << 10, 97887}};
const Card& card = *std::ranges::find(CARDS, atoi(getenv("STANDIN_CARD")), &Card::capability);

struct Context {
  std::atomic<int> references;
  std::atomic<size_t> taken;
  std::atomic<bool> peers[GPUS];
  std::atomic<Result> poison;  // of a kernel that faulted, which every later call returns
  int gpu() const;
} contexts[GPUS];
int Context::gpu() const { return this - contexts; }

bool initialised;
thread_local Context* current;
thread_local bool capturing;  // in the thread-local mode, which forbids calls that may wait for the GPU

// A stream, event, module or graph belongs to the context that made it.
struct Owned { Context* owner = current; };

#define ENTER REQUIRE(current && current->references > 0, INVALID_CONTEXT); TRY(current->poison)
#define OWN(handle) REQUIRE(handle && handle->owner == current, INVALID_HANDLE)

[[noreturn]] void hang() { for (;;) std::this_thread::sleep_for(1h); }

API cuGetErrorName(Result code, const char** name) {
#define NAME(n) code == n ? "CUDA_ERROR_" #n :
  *name = NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(PEER_ACCESS_UNSUPPORTED) NAME(ILLEGAL_ADDRESS) NAME(NOT_SUPPORTED) nullptr;
  return *name ? SUCCESS : INVALID_VALUE;
}

API cuInit(unsigned) { return initialised = true, SUCCESS; }
API cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }

#define DEVICE(device) REQUIRE(initialised, NOT_INITIALIZED); REQUIRE(device >= 0 && device < GPUS, INVALID_DEVICE)
API cuDeviceGetCount(int* count) { DEVICE(0); return *count = GPUS, SUCCESS; }
API cuDeviceGet(int* device, int ordinal) { DEVICE(ordinal); return *device = ordinal, SUCCESS; }
API cuDeviceGetName(char* name, int room, int device) { DEVICE(device); return snprintf(name, room, "%s", card.name), SUCCESS; }
API cuDeviceGetPCIBusId(char* id, int room, int device) { DEVICE(device); return snprintf(id, room, "FFFE:%02X:00.0", 0x1a + device), SUCCESS; }
API cuDeviceTotalMem_v2(size_t* bytes, int device) { DEVICE(device); return *bytes = card.mebibytes << 20, SUCCESS; }

API cuDeviceGetAttribute(int* value, int attribute, int device) {
  DEVICE(device);
  enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97, MPS_ENABLED = 133 };
  switch (attribute) {
    case MULTIPROCESSOR_COUNT: return *value = card.multiprocessors, SUCCESS;
    case CAPABILITY_MAJOR: return *value = card.capability / 10, SUCCESS;
    case CAPABILITY_MINOR: return *value = card.capability % 10, SUCCESS;
    case MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = card.shared_bytes, SUCCESS;
    case MPS_ENABLED: return *value = 0, SUCCESS;
  }
  return misuse(INVALID_VALUE, __func__, "attribute " + std::to_string(attribute) + " is not imitated");
}

API cuDevicePrimaryCtxRetain(Context** context, int device) { DEVICE(device); return (*context = &contexts[device])->references++, SUCCESS; }

API cuDevicePrimaryCtxRelease_v2(int device) {
  DEVICE(device);
  Context& context = contexts[device];
  REQUIRE(context.references > 0, INVALID_CONTEXT);
  if (--context.references == 0) REQUIRE(context.taken == 0 || context.poison, SUCCESS);  // a leak
  return SUCCESS;
}

API cuCtxSetCurrent(Context* context) { return current = context, SUCCESS; }

API cuCtxEnablePeerAccess(Context* peer, unsigned flags) {
  ENTER;
  REQUIRE(peer >= contexts && peer < contexts + GPUS && peer != current && peer->references > 0 && flags == 0, INVALID_CONTEXT);
  return NO_PEERS ? PEER_ACCESS_UNSUPPORTED : current->peers[peer->gpu()].exchange(true) ? PEER_ACCESS_ALREADY_ENABLED : SUCCESS;
}
