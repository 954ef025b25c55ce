// Modules and launches, which are held to the card's limits and to what the PTX declares.
struct Module : Owned { std::string_view text; };

struct Function {
  Module* module;
  std::string name;
  size_t argument_bytes, most_threads, static_shared = 0, dynamic_shared = 48 << 10;
  std::vector<size_t> addresses;  // offsets in the argument
};

size_t number_after(std::string_view text, std::string_view label) { return strtoul(&text.at(text.find(label) + label.size()), nullptr, 10); }

API cuModuleLoadData(Module** module, const char* ptx) {
  ENTER;
  const std::string_view text = strdup(ptx), target = text.substr(text.find(".target sm_"), 16);
  const int capability = number_after(target, "sm_");
  REQUIRE(target.find("0a") == target.npos ? capability <= card.capability : capability == card.capability, NO_BINARY_FOR_GPU);
  return *module = new Module{{}, text}, SUCCESS;
}

API cuModuleUnload(Module* module) { ENTER; OWN(module); return module->owner = nullptr, free(const_cast<char*>(module->text.data())), SUCCESS; }

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER; OWN(module);
  const std::string_view text = module->text;
  const size_t start = text.find(".entry " + std::string(name) + "(");
  REQUIRE(start != text.npos, NOT_FOUND);
  const std::string_view body = text.substr(start, text.find(".entry ", start + 1) - start);
  const bool capped = body.find(".maxnreg ") < body.find(".maxntid ");  // and then has no bound on its threads but the registers
  Function* f = *function = new Function{module, name, number_after(body, "_param_0["), capped ? 65536 / number_after(body, ".maxnreg ") : number_after(body, ".maxntid ")};
  for (size_t at = 0; (at = text.find("\n.shared .align", at + 1)) != text.npos;) {
    const std::string_view line = text.substr(at, text.find(';', at) - at), declared = line.substr(line.rfind(' ') + 1);
    if (body.find(declared.substr(0, declared.find('['))) != body.npos) f->static_shared += line.ends_with(']') ? number_after(line, "[") : 8;
  }
  for (const auto& row : ARGUMENTS)
    if (f->name == row.kernel) {
      REQUIRE(row.bytes == f->argument_bytes && row.bytes <= 4096, INVALID_VALUE);
      for (char* next = const_cast<char*>(row.addresses); *next;) f->addresses.push_back(strtoul(next, &next, 10));
    }
  return SUCCESS;
}

API cuFuncSetAttribute(Function* f, int attribute, int value) {
  ENTER; OWN(f->module);
  enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, PREFERRED_SHARED_MEMORY_CARVEOUT = 9 };
  if (attribute == PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 && value <= 100) return SUCCESS;
  if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || f->static_shared + value > size_t(card.shared_bytes))
    return misuse(INVALID_VALUE, __func__, f->name + " has " + std::to_string(f->static_shared) + " and asks for " + std::to_string(value));
  return f->dynamic_shared = value, SUCCESS;
}

struct LaunchAttribute { uint64_t id, value[8]; };
struct LaunchConfig {
  Dim grid, block;
  unsigned shared_bytes;
  Stream* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

API cuLaunchKernelEx(const LaunchConfig* c, Function* f, char** arguments, void** extra) {
  ENTER; OWN(c->stream);
  REQUIRE(f && !extra, INVALID_HANDLE);
  OWN(f->module);
  REQUIRE(c->grid.x > 0 && c->grid.x <= INT32_MAX && c->grid.y > 0 && c->grid.y <= 65535 && c->grid.z > 0 && c->grid.z <= 65535, INVALID_VALUE);
  REQUIRE(c->block.x > 0 && c->block.x <= std::min<size_t>(f->most_threads, 1024) && c->block.y == 1 && c->block.z == 1, INVALID_VALUE);
  REQUIRE(c->shared_bytes <= f->dynamic_shared, INVALID_VALUE);
  constexpr int CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6, LAUNCH_CARVEOUT = 14;
  for (unsigned i = 0; i < c->attribute_count; i++) {
    const LaunchAttribute& a = c->attributes[i];
    REQUIRE(a.id == LAUNCH_CARVEOUT ? a.value[0] <= 100 : (a.id == PROGRAMMATIC_STREAM_SERIALIZATION || a.id == CLUSTER_DIMENSION) && card.capability >= 90, NOT_SUPPORTED);
    if (const Dim& cluster = *reinterpret_cast<const Dim*>(a.value); a.id == CLUSTER_DIMENSION)
      REQUIRE(cluster.x > 1 && cluster.x <= 8 && c->grid.x % cluster.x == 0 && cluster.y == 1 && cluster.z == 1, INVALID_VALUE);
  }
  for (const size_t offset : f->addresses)
    if (const char* at = *as<char*>(arguments[0] + offset); at && !reaches(at, 0))
      return misuse(ILLEGAL_ADDRESS, __func__, f->name + " is given memory that its GPU cannot reach, at offset " + std::to_string(offset));
  if (const Work work = imitate(f->name, arguments[0], c->grid)) c->stream->add(work);
  return SUCCESS;
}
