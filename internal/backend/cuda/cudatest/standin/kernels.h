// The kernels of collective.cu, with the same layouts of messages, and the same waits.
struct Dim { unsigned x, y, z; };

// Each GPU's waiting kernels are woken after any write to a peer.
Signal* const written = new Signal[GPUS];
void wake() { for (int gpu = 0; gpu < GPUS; gpu++) written[gpu].raise(); }

template <class T> T* as(const char* at) { return reinterpret_cast<T*>(const_cast<char*>(at)); }
template <class T> T load(T* at) { return std::atomic_ref(*at).load(); }

void await_rank(const Watchdog& watchdog, int rank, const std::function<bool()>& arrived) {
  PeerState* state = as<PeerState>(watchdog.State);
  // Where every message comes in the end, a busy machine must not make one late.
  const Clock::duration most = LOSSY_LINK || HUNG_LINK || HUNG_STEP || NO_PEER_COPIES ? std::chrono::nanoseconds(watchdog.Timeout) : 24h;
  if (state->Broken || arrived() || written[current->gpu()].await(arrived, most)) return;
  state->Broken = 1, *as<int32_t>(watchdog.Missing) = 1 + rank;
}

void pass(const Barrier& b) {
  if (b.Members == 0) return;
  const uint64_t mine = uint64_t{as<PeerState>(b.Watchdog.State)->Step} << 32 | b.Index;
  for (int m = 0; m < b.Members; m++)
    if (arrives(b.Signals[m])) std::atomic_ref(*as<uint64_t>(b.Signals[m])) = mine;
  wake();
  for (int m = 0; m < b.Members; m++) await_rank(b.Watchdog, b.FirstRank + m, [&] { return load(as<uint64_t>(b.Flags) + m) >= mine; });
}

// Four values of bfloat16 travel as one word.
struct Four {
  float v[4] = {};
  void add(uint64_t word) { for (int i = 0; i < 4; i++) v[i] += std::bit_cast<float>(static_cast<uint32_t>(word >> 16 * i << 16)); }
  uint64_t narrow() const {
    uint64_t word = 0;
    for (int i = 0; i < 4; i++) {
      const uint32_t bits = std::bit_cast<uint32_t>(v[i]);
      word |= uint64_t{(bits + 0x7fff + (bits >> 16 & 1)) >> 16} << 16 * i;
    }
    return word;
  }
};

// Of all that a sink does, only the trials' plain store is imitated.
void write(const Sink& sink, int row, int column, uint64_t word) {
  Four sum;
  if (sum.add(word); sink.Values) memcpy(as<float>(sink.Values) + size_t(row) * sink.Stride + column, sum.v, sizeof sum);
}

// Calls send for each member that a message would reach.
void to_members(const Outbox& box, size_t bytes, const std::function<void(int, char*)>& send) {
  for (int m = 0; m < box.Members; m++)
    if (!reaches(box.To[m], bytes)) current->poison = misuse(ILLEGAL_ADDRESS, __func__, "a message overruns its window");
    else if (arrives(box.To[m])) send(m, box.To[m]);
  wake();
}

// The part is sent here even if gemv has been told to, which is not imitated.
void polling_all_reduce(const PollingArgs& a, Dim grid) {
  uint32_t* rounds = as<PeerState>(a.Watchdog.State)->Rounds;
  const auto each = [&](int only, auto visit) {  // thread whose columns a rank adds up, or any
    for (unsigned block = 0; block < grid.x * grid.y; block++)
      for (int thread = std::max(only, 0) * a.Sum.Slice, end = only < 0 || !a.Sum.Slice ? THREADS : thread + a.Sum.Slice; thread < end; thread++) {
        const int row = block / grid.y, column = 4 * (block % grid.y * THREADS + thread), owner = a.Sum.Slice ? thread / a.Sum.Slice : 0;
        if (column < a.Width) visit(row, column, owner, (2 * block + rounds[block] % 2) * THREADS + thread - owner * a.Sum.Slice);
      }
  };
  const auto put = [](char* slot, int place, uint64_t word) { __atomic_store_n(as<uint64_t>(slot) + place, word ? word : 0x8000800080008000, __ATOMIC_RELEASE); };
  const auto take = [&](int place, int first, int end) {
    Four sum;
    for (int rank = first; rank < end; rank++) {
      uint64_t* word = as<uint64_t>(a.Slots + rank * a.SlotBytes) + place;
      if (!__atomic_load_n(word, __ATOMIC_ACQUIRE)) await_rank(a.Watchdog, rank, [&] { return load(word) != 0; });
      sum.add(*word), *word = 0;
    }
    return sum.narrow();
  };
  to_members(a.Sum.Outbox, a.SlotBytes, [&](int m, char* slot) {
    each(m, [&](int row, int column, int, int place) { put(slot, place, as<uint64_t>(a.Part)[(size_t(row) * a.Stride + column) / 4]); });
  });
  if (a.Sum.Slice) {
    std::vector<std::pair<int, uint64_t>> sums;
    each(a.Sum.Outbox.Own, [&](int, int, int, int place) { sums.emplace_back(place + a.Sum.Slice, take(place, 0, a.Sum.Outbox.Members)); });
    to_members(a.Sum.Outbox, a.SlotBytes, [&](int, char* slot) { for (auto [place, word] : sums) put(slot, place, word); });
  }
  each(-1, [&](int row, int column, int owner, int place) {
    write(a.Sink, row, column, a.Sum.Slice ? take(place + a.Sum.Slice, owner, owner + 1) : take(place, 0, a.Sum.Outbox.Members));
  });
  for (unsigned block = 0; block < grid.x * grid.y; block++) rounds[block]++;
}

void send_rows(const SendingArgs& a, bool scatter) {
  to_members(a.Outbox, size_t(16) * a.Count * a.Pieces, [&](int m, char* slot) {
    const int first = scatter ? m * a.Pieces : 0, pieces = std::clamp(a.Width - first, 0, a.Pieces);
    for (size_t row = 0; row < size_t(a.Count); row++) {
      memcpy(slot + 16 * row * a.Pieces, a.Rows + row * a.RowBytes + 16 * first, 16 * pieces);
      memset(slot + 16 * (row * a.Pieces + pieces), 0, 16 * (a.Pieces - pieces));
    }
  });
}

void reduce_slice(const ReductionArgs& a, Dim) {
  pass(a.Parts.Barrier);
  std::vector<uint64_t> sums(2 * a.Count);
  for (size_t i = 0; i < sums.size(); i++) {
    Four sum;
    for (int rank = 0; rank < a.Sums.Members; rank++) sum.add(as<uint64_t>(a.Parts.Slots + rank * a.Parts.SlotBytes)[i]);
    sums[i] = sum.narrow();
  }
  to_members(a.Sums, 16 * a.Count, [&](int, char* slot) { memcpy(slot, sums.data(), 16 * a.Count); });
}

void finish_all_reduce(const SummingArgs& a, Dim grid) {
  pass(a.Inbox.Barrier);
  for (size_t row = 0; row < grid.x; row++)
    for (int column = 0; column < a.Width; column += 4) {
      Four sum;
      for (int i = 0; i < a.Parts; i++) sum.add(as<uint64_t>(a.Inbox.Slots + (column / a.Columns + i) * a.Inbox.SlotBytes)[(row * a.Columns + column % a.Columns) / 4]);
      write(a.Sink, row, column, sum.narrow());
    }
}

void finish_all_gather(const GatheringArgs& a, Dim grid) {
  pass(a.Inbox.Barrier);
  for (size_t row = 0; row < grid.x; row++)
    for (size_t rank = 0; rank < grid.z; rank++)
      memcpy(as<float>(a.Values) + row * a.Stride + a.Starts[rank], as<float>(a.Inbox.Slots + rank * a.Inbox.SlotBytes) + row * a.Columns, 4 * (a.Starts[rank + 1] - a.Starts[rank]));
}

template <class Args> Work bind(void (*kernel)(const Args&, Dim), const char* args, Dim grid) {
  return [=, copy = *as<Args>(args)] { kernel(copy, grid); };
}

// Returns what a launch does, which for most kernels is nothing.
Work imitate(std::string_view kernel, const char* args, Dim grid) {
  if (kernel == "polling_all_reduce") return bind(polling_all_reduce, args, grid);
  if (kernel == "reduce_slice") return bind(reduce_slice, args, grid);
  if (kernel == "finish_all_reduce") return bind(finish_all_reduce, args, grid);
  if (kernel == "finish_all_gather") return bind(finish_all_gather, args, grid);
  if (kernel == "wait_for_ranks") return [a = *as<WaitArgs>(args)] { pass(a.Barrier); };
  if (kernel == "broadcast_rows" || kernel == "broadcast_beside" || kernel == "scatter_columns") return [a = *as<SendingArgs>(args), scatter = kernel[0] == 's'] { send_rows(a, scatter); };
  if (kernel == "start_step") return [a = *as<StepStartArgs>(args)] { if (a.Counter) *as<uint32_t>(a.Counter) = a.Step; };
  if (kernel == "timestamp") return [a = *as<ClockArgs>(args)] { *as<uint64_t>(a.Time) = Clock::now().time_since_epoch().count(); };
  const bool prefill_product = kernel.starts_with("gem") && !capturing;
  if (prefill_product && SLOW_STEPS) return [] { std::this_thread::sleep_for(170ms); };
  if (prefill_product && HUNG_STEP && current->gpu() == VICTIM) return hang;
  return nullptr;
}
