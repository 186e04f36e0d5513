// The stand-in NCCL's side of a tuner plugin, and its simulated call times. It keeps to what NCCL 2.30 does: it takes
// the newest table in the library that NCCL_TUNER_PLUGIN names, keeps the context inside the communicator, and gives
// the costs as one flat array. STAND_IN_TUNER_VERSION hides the tables above that version.
#pragma once
#ifdef _WIN32
#include <windows.h>
#define dlopen(name, flags) (void*)LoadLibraryA(name)
#define dlsym(library, name) GetProcAddress((HMODULE)library, name)
#else
#include <dlfcn.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>

#include "gpu.h"

enum Function { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE };

struct Plan {
  static constexpr int TREE_SIMPLE = 2, RING_LL128 = 4, RING_SIMPLE = 5, CHANNELS = 32, CHUNK = 512 << 10;
  int method = RING_SIMPLE, channels = 16;
  size_t chunk = CHUNK;

  // The simulated time of a call. The least is 100, with 4 channels and chunks of 64 KiB, by a tree for all_reduce and
  // by a ring with LL128 otherwise.
  long microseconds(Function function) const {
    int best = function == ALL_REDUCE ? TREE_SIMPLE : RING_LL128;
    return 100 + 50 * (method != best) + 15 * std::abs(std::log2(channels) - 2) + 10 * std::abs(std::log2(chunk) - 16);
  }
};

class Tuner {
  struct Table {
    const char* name;
    void *init, *advise;
    int (*close)(void*);
    int (*chunk)(void*, int, size_t, int, int, int, size_t*);
  };
  const Table* table = nullptr;
  int version = 0;
  void* context = nullptr;

  static void check(int result) {
    if (result) gpu::violation("the tuner plugin failed");
  }

 public:
  void open(size_t ranks) {
    const char *name = getenv("NCCL_TUNER_PLUGIN"), *newest = getenv("STAND_IN_TUNER_VERSION");
    void* library = name ? dlopen(name, RTLD_NOW | RTLD_LOCAL) : nullptr;
    for (version = newest ? atoi(newest) : 6; library && version >= 3; version--) {
      table = (const Table*)dlsym(library, ("ncclTunerPlugin_v" + std::to_string(version)).c_str());
      if (!table) continue;
      if (version < 5) return check(((int (*)(size_t, size_t, void*, void**))table->init)(ranks, 1, nullptr, &context));
      using Init = int (*)(void**, uint64_t, size_t, size_t, void*, void*, void*);
      return check(((Init)table->init)(&context, 77, ranks, 1, nullptr, nullptr, nullptr));
    }
  }

  void close() {
    if (table) check(table->close(context));
    table = nullptr;
  }

  Plan plan(Function function, size_t bytes) const {
    Plan plan;
    if (!table) return plan;
    float costs[7 * 3];
    std::fill_n(costs, 7 * 3, -1);
    // NCCL's estimates favour a plain ring. Only all_reduce has trees.
    const float estimates[] = {900, 30, 25, 40, 22, 20};
    int first = function == ALL_REDUCE ? 0 : 3, algorithms = version == 3 ? 6 : 7, channels = 0;
    std::copy(estimates + first, estimates + 6, costs + first);
    using OldAdvise = int (*)(void*, int, size_t, int, float**, int, int, int*);
    using Advise = int (*)(void*, int, size_t, int, float**, int, int, int, int*);
    check(version == 3 ? ((OldAdvise)table->advise)(context, function, bytes, 1, (float**)costs, algorithms, 3, &channels)
                       : ((Advise)table->advise)(context, function, bytes, 1, (float**)costs, algorithms, 3, 0, &channels));
    plan.method = -1;
    for (int method = 0; method < 7 * 3; method++)
      if (costs[method] >= 0 && (plan.method < 0 || costs[method] < costs[plan.method])) plan.method = method;
    if (plan.method < first || plan.method >= 6 || channels < 0) gpu::violation("the tuner plugin chose what is not available");
    if (channels) plan.channels = std::min(channels, Plan::CHANNELS);
    if (version >= 6) check(table->chunk(context, function, bytes / plan.channels, plan.method / 3, plan.method % 3, 1, &plan.chunk));
    plan.chunk = std::min<size_t>(plan.chunk, 2 * Plan::CHUNK);
    return plan;
  }
};
